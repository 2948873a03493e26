/**
 * Cuts a request down to what a model server needs to answer, with nothing that tells who asked.
 * The rules are Python's, as data, and docs/vectors/requests.json holds both to the same bytes.
 */

export { asFloats } from "./floats.ts";
export { description, errorBody, listing } from "./local-answers.ts";
export { Memory, type Recorder } from "./memory.ts";
export { modelNamed, routeOf } from "./names.ts";
export { Call, type Fields, Listing, MAX_REQUEST_BYTES, parse } from "./request.ts";
export { routeAt } from "./table.ts";
