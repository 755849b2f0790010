const PAGE = 12;
const [search, arm, fate, order, more, count, gallery] =
  ["search", "arm", "fate", "order", "more", "count", "gallery"].map(id => document.getElementById(id));
const cards = [...document.querySelectorAll(".card")].map(node => ({
  node,
  vig: Number(node.dataset.vig),
  keptBy: node.dataset.kept.split(" "),
  text: node.querySelector(".text").textContent.toLowerCase(),
  isSuspect: node.parentNode !== gallery,
}));
// Suspects keep their own section, and are found in the gallery too.
const listed = cards.map(card => (card.isSuspect ? { ...card, node: card.node.cloneNode(true) } : card));
let limit = PAGE;

function show() {
  const isKept = card => card.keptBy.includes(arm.value);
  const words = search.value.toLowerCase().split(/\s+/);
  document.body.dataset.arm = arm.value;
  for (const card of arm.value ? [...cards, ...listed] : []) {
    const label = card.node.querySelector(".fate");
    label.textContent = isKept(card) ? "kept" : "dropped";
    label.classList.toggle("dropped", !isKept(card));
  }
  const found = listed
    .filter(card => words.every(word => card.text.includes(word)))
    .filter(card => fate.value === "all" || (fate.value === "kept") === isKept(card))
    .sort((first, second) => Number(order.value) * (first.vig - second.vig));
  gallery.replaceChildren(...found.slice(0, limit).map(card => card.node));
  count.textContent = `${found.length} of ${listed.length} records`;
  more.hidden = found.length <= limit;
}

for (const control of [search, arm, fate, order]) {
  control.addEventListener("input", () => { limit = PAGE; show(); });
}
more.addEventListener("click", () => { limit *= 3; show(); });
// In MLflow's frame the page has no address of its own, so a link to a section would lead nowhere.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", event => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  });
}
document.querySelector(".controls").hidden = false;
show();
