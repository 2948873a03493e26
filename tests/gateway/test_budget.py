import gc
import weakref

from underseal_gateway import budget


class Leftover:
    def __init__(self):
        self.cycle = self


def test_what_failed_requests_leave_in_cycles_is_freed_before_it_outgrows_the_budget():
    shared = budget.Budget()
    gc.disable()
    try:
        leftover = weakref.ref(Leftover())
        for _ in range(3):
            assert leftover() is not None
            share = budget.Share(shared)
            share.take(budget.MAX_BUFFERED // 2)
            share.release()
    finally:
        gc.enable()
    assert (leftover(), shared.used) == (None, 0)
