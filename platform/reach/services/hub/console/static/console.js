// Refreshes a live page in place. Every page also works without this script.
"use strict";

const NOTICE_TIMEOUT_MS = 6000;
const FETCH_TIMEOUT_MS = 15000;
const content = document.getElementById("content");
const refreshStatus = document.getElementById("refresh-status");
const intervalMs = Number(content.dataset.refreshS) * 1000;
const loadedAt = Date.now();

function morphElement(element, replacement) {
  Idiomorph.morph(element, replacement, {
    ignoreActiveValue: true,
    callbacks: { beforeAttributeUpdated: (name) => name !== "open" },
  });
}

function listRowIds(root) {
  return Array.from(root.querySelectorAll("[data-row]"), (row) => row.id).join(" ");
}

// Updates the rows that are shown, and never adds, removes or reorders any. Returns true if the list differs.
function updateRows(nextPage, nextContent) {
  const isChanged = listRowIds(content) !== listRowIds(nextContent);
  const rows = Array.from(content.querySelectorAll("[data-row]"));
  const hoveredIndex = rows.findIndex((row) => row.matches(":hover"));
  rows.forEach((row, index) => {
    const nextRow = nextPage.getElementById(row.id);
    if (!nextRow) {
      row.classList.add("stale");
      return;
    }
    const [previous, height] = [row.cloneNode(true), row.offsetHeight];
    morphElement(row, nextRow.cloneNode(true));
    // A change of height would move another row under the pointer.
    if (index < hoveredIndex && row.offsetHeight !== height) morphElement(row, previous);
  });
  return isChanged;
}

function showRefreshStatus(text) {
  refreshStatus.hidden = !text;
  if (refreshStatus.firstElementChild.textContent !== text) refreshStatus.firstElementChild.textContent = text;
}

async function refreshPage() {
  const response = await fetch(location.href, {
    headers: { "Reach-Refresh": "true" },
    redirect: "error",
    signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
  });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const nextPage = new DOMParser().parseFromString(await response.text(), "text/html");
  const nextContent = nextPage.getElementById("content");
  if (listRowIds(content)) {
    showRefreshStatus(updateRows(nextPage, nextContent) ? "This list has changed." : "");
  } else {
    morphElement(content, nextContent);
    showRefreshStatus("");
  }
  if (Date.now() - loadedAt > NOTICE_TIMEOUT_MS) document.querySelector("#notice.good")?.remove();
}

async function refreshPeriodically() {
  if (!document.hidden) await refreshPage().catch(() => showRefreshStatus("This page could not be refreshed."));
  setTimeout(refreshPeriodically, intervalMs);
}

if (intervalMs) setTimeout(refreshPeriodically, intervalMs);
// A page that answers a refused form becomes a GET in the history, so that Back and Reload submit nothing.
history.replaceState(null, "");
addEventListener("pageshow", (event) => event.persisted && location.reload());
// On a phone the menu scrolls sideways. `scrollIntoView` would also move the starting point of the Tab key.
const currentLink = document.querySelector("aside [aria-current]");
if (currentLink) currentLink.parentElement.scrollLeft = currentLink.offsetLeft - 120;
