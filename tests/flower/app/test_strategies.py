from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from umbel.flower.app.strategies import central_privacy


def test_privacy_is_seen_through_a_wrapper_of_the_apps_own():
    wrapper, private = FedAvg(), DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 2)
    wrapper.inner, wrapper.itself = private, wrapper
    assert central_privacy(wrapper) is private
