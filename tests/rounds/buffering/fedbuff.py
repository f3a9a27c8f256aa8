"""An app whose updates are known, and FedBuff written out, to check a buffered run's weights."""

import numpy as np
import safetensors.numpy

# The update depends on the model that the client was sent, on the client and on the round. Its
# first weight is always negative: an array that has no negative value is kept so, as a variance is.
TRAIN = "weights = 0.5 * (weights - client) + np.sin(np.arange(3) + client * round) - [2, 0, 0]\n"
TRAIN += 'metrics["num-examples"] = 1 + client % 3\n'


def expected_weights(rounds):
    """The weights if each update that the rounds list has counted once, and none twice."""
    models, seen = [np.zeros(3)], set()
    for finished in rounds:
        step, total = np.zeros(3), 0
        for client, staleness in zip(finished.participants, finished.staleness, strict=True):
            sent_in = finished.round - staleness
            assert (client, sent_in) not in seen
            seen.add((client, sent_in))
            change = np.sin(np.arange(3) + client * sent_in) - 0.5 * models[sent_in - 1]
            change[0] -= 2
            step += (1 + client % 3) * change / np.sqrt(1 + staleness)
            total += 1 + client % 3
        models.append(models[-1] + step / max(total, 1))
    return models[-1]


def weights_in(path):
    return safetensors.numpy.load_file(path)["w"]
