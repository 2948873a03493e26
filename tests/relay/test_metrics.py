from underseal_net import server
from underseal_relay.metrics import ENDING_OF


def test_every_refusal_that_a_server_can_give_is_counted():
    assert set(server.ServerCode) <= set(ENDING_OF)
