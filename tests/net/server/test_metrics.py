from cryptography import x509

from support import wire
from support.metrics import samples
from underseal_net.server import certificates
from underseal_net.server.metrics import metric


def test_a_label_stays_text():
    awkward = 'a"} 2\nb\\'
    text = metric("a_total", "A.", {awkward: 1}, "model") + metric("b", "B.", None)
    assert samples(text) == {("a_total", awkward): 1}


def test_the_dates_of_certificates_are_those_that_cryptography_reads():
    pem = wire.identity().authority + wire.ending_in(3).certificate  # Both kinds of time.
    assert [(each.starts, each.expires) for each in certificates.read(pem)] == [
        (each.not_valid_before_utc.timestamp(), each.not_valid_after_utc.timestamp())
        for each in x509.load_pem_x509_certificates(pem)
    ]
