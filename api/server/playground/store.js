// Keeps values in the browser's IndexedDB, so that they outlast a reload.

import { notify } from "./dom.js";

const settled = (request, success) => new Promise((resolve, reject) => {
  request.addEventListener(success, () => resolve(request.result));
  request.onerror = request.onabort = ({ target }) => reject(target.error);
});

// Servers under different prefixes of one proxy share an origin, and must not share their runs.
const database = Promise.resolve().then(() => {
  const request = indexedDB.open(`omnistage${location.pathname}`);
  request.onupgradeneeded = () => ["runs", "draft"].forEach((name) => request.result.createObjectStore(name));
  return settled(request, "success");
});

/** Make one request to a table. A failure is reported, and the page goes on with what it has in memory. */
async function transact(table, mode, ask) {
  try {
    const transaction = (await database).transaction(table, mode);
    const request = ask(transaction.objectStore(table));
    transaction.commit(); // Without this, a reload right now would abort the transaction.
    await settled(transaction, "complete");
    return request.result;
  } catch (error) {
    const cause = error?.name === "QuotaExceededError" ? "its storage is full" : "its storage is unavailable";
    notify("storage", `The browser cannot keep your work, because ${cause}. Save the runs that you need before you reload.`);
  }
}

export const get = (table, key) => transact(table, "readonly", (store) => store.get(key));
export const getAll = (table) => transact(table, "readonly", (store) => store.getAll());
export const put = (table, key, value) => transact(table, "readwrite", (store) => store.put(value, key));
export const remove = (table, key) => transact(table, "readwrite", (store) => store.delete(key));
