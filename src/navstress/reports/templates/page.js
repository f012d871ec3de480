/** Sorts a table when a header is clicked, by the cells' numeric `data-sort-key` if they have one. */
function setUpSorting(table) {
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator(undefined, { numeric: true });
  headers.forEach((header, columnIndex) => {
    header.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? -1 : 1;
      headers.forEach((otherHeader) => otherHeader.removeAttribute("aria-sort"));
      header.ariaSort = direction > 0 ? "ascending" : "descending";
      const visibleRowCount = body.querySelectorAll("tr:not([hidden])").length;
      const entries = [...body.rows].map((row) => {
        const cell = row.cells[columnIndex];
        return { row, sortKey: cell.dataset.sortKey, text: cell.textContent };
      });
      entries.sort((a, b) => direction * (a.sortKey ? a.sortKey - b.sortKey : collator.compare(a.text, b.text)));
      body.replaceChildren();
      entries.forEach(({ row }, rowIndex) => {
        row.hidden = rowIndex >= visibleRowCount;
        body.append(row);
      });
    });
  });
}

document.querySelectorAll("table.failures").forEach(setUpSorting);
for (const button of document.querySelectorAll(".show-all")) {
  button.addEventListener("click", () => {
    document.querySelectorAll(`#${button.dataset.table} tr[hidden]`).forEach((row) => (row.hidden = false));
    button.remove();
  });
}
