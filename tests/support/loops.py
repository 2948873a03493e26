"""Runs a test on uvloop, as the servers run, and on asyncio's own loop, as a library may."""

import asyncio
import inspect

import pytest
import uvloop


def on_both_loops(test):
    """An error that reaches the loop's own handler fails the test."""

    def run(new_loop, **arguments):
        errors = []
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(asyncio.wait_for(test(**arguments), 90))
        assert not errors

    extra = inspect.Parameter("new_loop", inspect.Parameter.KEYWORD_ONLY)
    run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values(), extra])
    loops = [uvloop.new_event_loop, asyncio.new_event_loop]
    return pytest.mark.parametrize("new_loop", loops, ids=["uvloop", "asyncio"])(run)
