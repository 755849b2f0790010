"""The figures that the VIG paper reports (arXiv 2602.17186v1, Table 3). None was measured with visgain."""

MODELS = [f"{model}{arm}" for model in ("LLaVA-1.5 7B", "LLaVA-1.5 13B", "ShareGPT4V 7B") for arm in ("", " + VIG")]
FIGURES = {
    "Active tokens, millions": (58.61, 38.45, 58.61, 12.14, 60.33, 39.20),
    "POPE F1 ↑": (85.90, 85.93, 85.72, 86.95, 85.69, 87.15),
    "POPE accuracy ↑": (87.08, 87.47, 87.05, 87.53, 86.98, 87.24),
    "CHAIRs ↓": (52.93, 47.00, 51.96, 48.19, 28.12, 25.66),
    "CHAIRi ↓": (14.99, 12.80, 13.22, 13.19, 7.88, 6.56),
    "MMHal score ↑": (1.71, 2.23, 2.05, 2.12, 1.80, 2.01),
    "MMHal hallucinated, % ↓": (71.25, 62.78, 67.09, 63.11, 70.99, 66.12),
    "MMBench ↑": (65.46, 66.33, 67.52, 68.67, 65.89, 67.81),
    "LLaVA-W ↑": (59.02, 61.22, 72.01, 73.45, 64.49, 66.67),
    "MM-Vet ↑": (28.62, 32.71, 36.19, 36.87, 33.16, 35.51),
    "DocVQA accuracy ↑": (22.31, 22.51, 24.08, 25.27, 26.15, 28.23),
}
PAPER_ROWS = [
    ["The paper's", *MODELS],
    *([label, *(f"{value:.2f}" for value in row)] for label, row in FIGURES.items()),
]
