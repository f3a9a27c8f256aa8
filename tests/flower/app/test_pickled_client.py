import pickle

import numpy as np
import torch

from umbel.flower.app.pickled_client import ClientObjects, ClientPublisher


def publish(value):
    return ClientPublisher(ClientObjects(value))


def test_each_copy_is_its_own_and_equal_arrays_share_no_memory():
    publisher = publish([np.zeros(10_000), np.zeros(10_000), torch.zeros(10_000), torch.zeros(2)])
    for pickled in (publisher.pickled, pickle.loads(pickle.dumps(publisher.pickled))):
        for _ in range(2):
            arrays = pickled.load(publisher.update()).app
            for array in arrays:
                array += 1
            assert [float(array.max()) for array in arrays] == [1, 1, 1, 1]


def test_update_holds_only_the_arrays_that_have_changed():
    data, model = torch.rand(1_000_000), torch.zeros(10_000)
    publisher = publish({"parts": data.chunk(100), "model": model})
    assert publisher.update() == ()
    model += 1
    update = publisher.update()
    assert 40_000 < sum(map(len, update)) < 60_000
    assert publisher.update() is update
    copy = publisher.pickled.load(update).app
    assert copy["model"].equal(model)
    assert torch.cat(copy["parts"]).equal(data)


def test_tensors_of_every_kind_come_back_as_they_were():
    square = torch.rand(80, 80)
    tensors = [
        *(square.T, square[::2, 1], square.bfloat16(), square > 0.5, torch.tensor(3)),
        *(torch.empty(0), torch.ones(1).expand(5000), torch.nn.Parameter(square.clone())),
        torch.rand(2, 3, 20, 20).to(memory_format=torch.channels_last),
    ]
    for copy, tensor in zip(publish(tensors).pickled.load().app, tensors, strict=True):
        assert copy.equal(tensor)
        assert (type(copy), copy.dtype) == (type(tensor), tensor.dtype)
        assert (copy.requires_grad, copy.stride()) == (
            tensor.requires_grad,
            tensor.clone().stride(),
        )
        assert copy.data_ptr() % 64 == 0
