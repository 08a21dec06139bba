// The order of search results. Sphinx finds a word equally in every page that has it.
var Scorer = {
  score: ([page, , , , score]) => score + 2 * (page === "docs/arguments") - 2 * page.startsWith("notebooks/"),
  // Sphinx's own weights, which this object replaces.
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
