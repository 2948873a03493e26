"""Plays the cases of docs/vectors/choice.json on the state machine."""

from underseal_core.choice import Account, Choice, Ending, Fleet, Need, Stop


def play(case):
    """Returns the case's steps, each with what the state machine made of it."""
    step, turns, played = None, {}, []
    fleet = Fleet(case["machines"], case["min_nodes"])
    choice = Choice(Account(), lambda among: step.setdefault("among", among) and 0)
    for given in case["steps"]:
        step = {key: given[key] for key in ("at", "do", "prompt", "why") if key in given}
        now, prompt = step["at"], step["prompt"]
        match step["do"]:
            case "begin":
                earlier = turns[prompt][0].spent if prompt in turns else 0
                turns[prompt] = choice.begin(fleet, now, earlier=earlier), []
            case "draw":
                drawn = choice.draw(fleet, turns[prompt][0], Need(step["why"]), now)
                if isinstance(drawn, Stop):
                    step["stop"] = drawn.name.lower()
                else:
                    turns[prompt][1].append(drawn)
            case "fail":
                fleet.fail(turns[prompt][1][-1], now)
            case "end":
                choice.end(turns[prompt][0], Ending(step["why"]), now)
        credit = choice.credit(now)
        played.append(step | {"credit": credit.balance, "pause": credit.paused * credit.pause})
    return played
