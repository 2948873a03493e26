import { expect, test } from "vitest";

import { FULL } from "../../src/choice/credit.ts";
import { Fleet, machines } from "../../src/choice/fleet.ts";
import { Choice, type Ending, type Need, type Turn } from "../../src/choice/rules.ts";
import { Candidates, Roster } from "../../src/session/roster.ts";
import { vector } from "./vectors.ts";

interface Step {
  at: number;
  do: string;
  prompt: number;
  why?: string;
  among?: number;
  stop?: string;
}
type Case = { name: string; machines: number; min_nodes: number; steps: Step[] };

test.each(vector<Case[]>("choice"))("$name", async ({ machines, min_nodes, steps }) => {
  const [fleet, turns, last] = [new Fleet(machines, min_nodes), [] as Turn[], [] as number[]];
  let [credit, found] = [FULL, {} as Partial<Step>];
  const choice = new Choice(
    (change) => Promise.resolve((credit = change(credit))),
    (among) => ((found.among = among), 0),
  );
  for (const step of steps) {
    const { at, prompt, why } = step;
    found = { at, do: step.do, prompt, why };
    const earlier = turns[prompt]?.spent;
    if (step.do === "begin") turns[prompt] = await choice.begin(fleet, at, false, 0, earlier);
    if (step.do === "fail") fleet.fail(last[prompt]!, at);
    if (step.do === "end") await choice.end(turns[prompt]!, why as Ending, at);
    if (step.do === "draw") {
      const drawn = await choice.draw(fleet, turns[prompt]!, why as Need, at);
      if (typeof drawn === "string") found.stop = drawn;
      else last[prompt] = drawn;
    }
    const { balance, paused, pause } = await choice.credit(at);
    expect({ ...found, credit: balance, pause: paused ? pause : 0 }).toEqual(step);
  }
});

test.each([
  ["move many leases", true, 200, 1, 413],
  ["end with the leases", true, 1, 1, 20],
  ["pay for one draw a turn", true, 200, 19, 0],
  ["pay for no first turn", false, 200, 20, 0],
])("savings %s", async (_, leased, live, draws, expected) => {
  let credit = FULL;
  const fleet = new Fleet(100, 1);
  const choice = new Choice(
    (change) => Promise.resolve((credit = change(credit))),
    () => 0,
  );
  for (let leases = 0; leases < 200; leases++) {
    const turn = await choice.begin(fleet, 0, false, leases);
    await choice.draw(fleet, turn, "first", 0);
    await choice.end(turn, "answered", 0);
  }
  let moved = 0;
  for (; moved < 500; moved++) {
    const turn = await choice.begin(fleet, 0, leased, live);
    turn.tried.add(0);
    for (let left = draws; left; left--) await choice.draw(fleet, turn, "failed", 0);
    if (credit.paused) break;
  }
  expect(moved).toBe(expected);
});

test("each number picks another of the machines that stand and were not tried", () => {
  const fleet = new Fleet(12);
  for (const machine of [10, 0, 4]) fleet.fail(machine, 0);
  const picks = [...Array(fleet.count([4, 5])).keys()].map((n) => fleet.pick(() => n, [4, 5]));
  expect(picks).toEqual([1, 2, 3, 6, 7, 8, 9, 11]);
});

test("a challenge clears a machine only once until it answers", async () => {
  const roster = new Roster(() => (change) => Promise.resolve(change(FULL)), 2, false);
  const candidates = new Candidates([["a"], ["b"]], 2);
  async function comesBack(): Promise<boolean> {
    await roster.fail(candidates, 0, true);
    await roster.passed(candidates, 0);
    return !candidates.fleet.failed.has(0);
  }
  expect([await comesBack(), await comesBack()]).toEqual([true, false]);
  candidates.answered(0);
  expect(await comesBack()).toBe(true);
});

test("names that share a chip or a backend are one machine", () => {
  const node = (name: string, hardware_id: string, ...backends: string[]) => {
    return { name, hardware_id, backends, models: [] };
  };
  const nodes = [node("a", "1", "x"), node("b", "2"), node("c", "3", "x"), node("d", "3")];
  expect(machines(nodes)).toEqual([["a", "c", "d"], ["b"]]);
});
