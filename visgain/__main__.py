from visgain.cli import main

main()
