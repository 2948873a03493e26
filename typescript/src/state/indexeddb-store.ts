/** Keeps state in IndexedDB, whose transactions exclude the origin's other tabs and workers. */

import type { Store } from "./store.ts";

const [DATABASE, VERSION, RECORDS] = ["underseal", 1, "records"];

export function indexedDbStore(): Store {
  let opened: Promise<IDBDatabase> | undefined;

  function open(): Promise<IDBDatabase> {
    return (opened ??= new Promise((resolve, reject) => {
      const request = indexedDB.open(DATABASE, VERSION);
      request.onupgradeneeded = () => request.result.createObjectStore(RECORDS);
      request.onerror = () => ((opened = undefined), reject(request.error!));
      request.onsuccess = () => {
        const database = request.result;
        // Otherwise this tab would hold up another that upgrades or deletes the database.
        database.onversionchange = database.onclose = () => (
          (opened = undefined),
          database.close()
        );
        resolve(database);
      };
    }));
  }

  /** Reads a record, and writes `value` if it is `expected`. Gives what it read, once committed. */
  async function transact(name: string, expected?: string, value?: string) {
    const mode = value === undefined ? "readonly" : "readwrite";
    const transaction = (await open()).transaction(RECORDS, mode, { durability: "strict" });
    const records = transaction.objectStore(RECORDS);
    const read = records.get(name) as IDBRequest<string | undefined>;
    read.onsuccess = () => {
      if (value !== undefined && read.result === expected) records.put(value, name);
    };
    return new Promise<string | undefined>((resolve, reject) => {
      transaction.oncomplete = () => resolve(read.result);
      transaction.onabort = () => reject(transaction.error ?? new Error("it was aborted"));
    });
  }

  return {
    get: (name) => transact(name),
    swap: async (name, expected, value) => (await transact(name, expected, value)) === expected,
    place: (name) => `the record ${name} of the IndexedDB database "${DATABASE}"`,
  };
}
