"""One seed gives the same bits, however the calls are spread over workers."""

import random

import pytest

from tests.internals import GPU_DEVICE_FILES, patch_in_app

NOISE = "random.random() + np.random.rand(3) + np.random.default_rng().random() + hash('a') % 7"
UNEVEN = "time.sleep(os.urandom(1)[0] / 20_000)"  # so that replies come in no fixed order
SAMPLED = """
    strategy = FedAvg(0.5, 0.0)
    strategy.start(grid, model(np.random.rand(3).astype("float32")), num_rounds=3)
"""
LEGACY_CLIENT = f"""
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def get_parameters(self, config):
            return [np.random.rand(3)]

        def fit(self, parameters, config):
            {UNEVEN}
            return [parameters[0] + {NOISE}], random.randint(1, 99), {{}}

    app = ClientApp(client_fn=lambda context: Client().to_client())
"""
APPS = {
    "message API": {"train": f"{UNEVEN}; weights = weights + {NOISE}", "main": SAMPLED},
    "legacy": {
        "client": LEGACY_CLIENT,
        "server": """
        from flwr.server import ServerAppComponents, ServerConfig, strategy

        def server_fn(context):
            fedavg = strategy.FedAvg(fraction_fit=0.5, fraction_evaluate=0)
            return ServerAppComponents(strategy=fedavg, config=ServerConfig(num_rounds=3))

        app = ServerApp(server_fn=server_fn)
        """,
    },
    "legacy workflow": {
        "client": LEGACY_CLIENT,
        "main": """
        from flwr.server import LegacyContext, ServerConfig, strategy, workflow

        fedavg = strategy.FedAvg(fraction_fit=0.5, fraction_evaluate=0)
        workflow.DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(3), fedavg))
        """,
    },
    "torch": {
        "top": "import torch; layer = torch.nn.Linear(3, 3)",
        "train": "weights = weights + layer(torch.rand(3)).detach().numpy()",
        "main": SAMPLED,
    },
    "torch imported late": {
        "train": "import torch; weights = weights + torch.rand(3).numpy()",
        "main": SAMPLED,
    },
    "an import that starts a thread": {
        "top": "threading.Thread(target=hang, daemon=True).start(); BIAS = random.random()",
        "train": f"weights = weights + BIAS + {NOISE}",
        "main": SAMPLED,
    },
}


@pytest.mark.parametrize("parts", APPS.values(), ids=APPS)
def test_one_seed_gives_the_same_weights_for_any_workers(make_app, parts):
    app = make_app(**parts)
    one, three = (
        app.simulate(24, seed=7, workers=count, client_cpus=0.1, client_memory="1MB")
        for count in (1, 3)
    )
    assert (one.workers, three.workers) == (1, 3)
    assert app.observer.failures == []
    assert one.weights_sha256 == three.weights_sha256 is not None
    assert [r.clients for r in one.rounds] == [r.clients for r in three.rounds]


def test_each_seed_round_and_client_draws_its_own_numbers(make_app):
    app = make_app(
        top="import torch",
        train="note('draws', [random.random(), np.random.rand(), torch.rand(1).item()])",
        main="""
        import torch
        note("draws", [random.random(), np.random.rand(), torch.rand(1).item()])
        FedAvg(fraction_evaluate=0).start(grid, model(), 2)
        """,
    )
    for seed in (0, 1):
        app.simulate(3, seed=seed)
    assert [len(set(source)) for source in zip(*app.notes("draws"), strict=True)] == [14] * 3


def test_a_clients_numbers_do_not_depend_on_who_else_takes_part(make_app):
    app = make_app(train="if client == 1: note('draws', random.random())")
    app.simulate(2)
    app.simulate(9)
    assert app.notes("draws")[:2] == app.notes("draws")[2:]


def test_file_that_the_import_leaves_open_is_not_shared_between_workers(make_app):
    app = make_app(
        top="source = open(__file__, 'rb', buffering=0); head = []",
        train="head or head.append(source.read(4)); note('read', head[0].decode())",
    )
    assert app.simulate(4, workers=2, client_cpus=0.1, client_memory="1MB").workers == 2
    assert set(app.notes("read")) == {"from"}


def test_unseeded_generators_differ_from_each_other_also_across_forks(make_app):
    app = make_app(
        train="""
        for _ in range(2):
            note("draws", np.random.default_rng().random())
        for _ in range(2):
            if not (child := os.fork()):
                note("draws", np.random.default_rng().random())
                os._exit(0)
            os.waitpid(child, 0)
        """
    )
    app.simulate(2)
    assert len(set(app.notes("draws"))) == 16


def test_seed_that_the_app_sets_on_import_holds_for_its_server(make_app):
    app = make_app(top="random.seed(42)", main="note('draw', random.random())")
    app.simulate(1)
    assert app.notes("draw") == [random.Random(42).random()]


# Real PyTorch, on a machine that has a GPU's device file or none.
TORCH_SETTINGS = f"""
{patch_in_app(GPU_DEVICE_FILES, '[NOTES / "gpu"]')}
torch = __import__("torch")  # an import statement would bring a template that has PyTorch already

def settings():
    torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))  # which has no deterministic form
    return [torch.get_deterministic_debug_mode(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")]
"""


@pytest.mark.parametrize(
    ("has_gpu", "choice", "expected"),
    [
        (True, "", [1, ":4096:8"]),
        (True, "torch.set_deterministic_debug_mode(0)", [0, ":4096:8"]),
        (False, "", [0, None]),
    ],
    ids=["default", "the app's own choice", "no GPU"],
)
def test_pytorch_takes_deterministic_algorithms_on_a_gpu(
    make_app, monkeypatch, has_gpu, choice, expected
):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    app = make_app(
        top=TORCH_SETTINGS + choice,
        train="note('settings', settings())",
        main="""
        grid.send_and_receive(ask(grid))
        note("settings", sys.modules["client"].settings())
        """,
    )
    if has_gpu:
        app.note("gpu")
    app.simulate(2)
    assert app.notes("settings") == [expected] * 3
