"""A package laid out like Flower's baselines, with real Hydra and PyTorch."""

import json
import pickle
import textwrap
from pathlib import Path

from tests.apps import run_umbel

FILES = {
    "__init__.py": "",
    "conf/base.yaml": """
        rounds: 2
        rate: 0.1
        model: {_target_: baseline.models.Net}
        hydra: {job: {chdir: true}, sweep: {dir: results}}
        """,
    "models.py": """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(400, 1, bias=False)
        """,
    "main.py": """
        import pickle
        from pathlib import Path

        import flwr as fl
        import hydra
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        class Client(fl.client.NumPyClient):
            def __init__(self, net, loader, rate):
                self.net, self.loader, self.rate = net, loader, rate

            def get_parameters(self, config):
                return [self.net.weight.detach().numpy()]

            def fit(self, parameters, config):
                Path("trained here").touch()
                self.net.weight.data = torch.tensor(parameters[0])
                for inputs, targets in self.loader:
                    loss = (self.net(inputs) - targets).abs().mean()
                    (step,) = torch.autograd.grad(loss, [self.net.weight])
                    self.net.weight.data -= self.rate * step
                return self.get_parameters({}), len(self.loader.dataset), {}

            def evaluate(self, parameters, config):
                inputs, targets = self.loader.dataset.tensors
                error = inputs @ torch.tensor(parameters[0]).T - targets
                return error.abs().mean().item(), len(inputs), {}

        @hydra.main(config_path="conf", config_name="base", version_base=None)
        def main(cfg):
            torch.manual_seed(0)
            inputs = torch.randn(60, 400)
            loaders = [
                DataLoader(TensorDataset(part, part.sum(1, True)), 5, shuffle=True)
                for part in inputs.chunk(3)
            ]

            def client_fn(cid: str):
                return Client(hydra.utils.instantiate(cfg.model), loaders[int(cid)], cfg.rate)

            history = fl.simulation.start_simulation(
                client_fn=client_fn, num_clients=3, config=fl.server.ServerConfig(cfg.rounds)
            )
            Path("history.pkl").write_bytes(pickle.dumps(history))

        if __name__ == "__main__":
            main()
        """,
}


def test_each_job_of_a_multirun_is_a_run_that_works_in_hydras_folder():
    Path("baseline/conf").mkdir(parents=True)
    for name, text in FILES.items():
        Path("baseline", name).write_text(textwrap.dedent(text))
    flags = "--json", "--out", "run", "--workers", 1
    finished = run_umbel("run", *flags, "-m", "baseline.main", "--multirun", "rate=0,0.1")
    assert finished.returncode == 0, finished.stderr
    for job, result in enumerate(json.loads(finished.stdout)["simulations"]):
        history = pickle.loads(Path(f"results/{job}/history.pkl").read_bytes())
        first, last = (loss for _, loss in history.losses_distributed)
        assert [r["metrics"]["evaluate"]["loss"] for r in result["rounds"]] == [first, last]
        assert (last < 0.99 * first) == bool(job)
        assert Path(f"results/{job}/trained here").exists()
    manifest = json.loads(Path("run/simulation-2/run.json").read_text())
    assert manifest["app"]["run_config"] == {
        "rounds": 2,
        "rate": 0.1,
        "model._target_": "baseline.models.Net",
    }
