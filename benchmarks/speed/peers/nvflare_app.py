"""NVIDIA FLARE's FedAvg recipe in its simulator, as one command.

python nvflare_app.py DATA HOLDOUT ROUNDS frozen|recipe

It needs nvflare.txt installed, and ../stock on PYTHONPATH.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnable
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

HERE = Path(__file__).resolve().parent


class Announcer(PTFileModelPersistor):
    """The usual keeper of the global model, which FedAvg calls as each round ends."""

    def __init__(self, rounds: int, *args: Any, **kwargs: Any) -> None:
        # FLARE passes the base class's arguments to its server only if it sees both of these.
        super().__init__(*args, **kwargs)
        self.rounds, self.finished = rounds, 0

    def save_model(self, ml: ModelLearnable, fl_ctx: FLContext) -> None:
        """Save the model under the round's number, and announce the round."""
        super().save_model(ml, fl_ctx)
        self.finished += 1
        Path(self.global_model_file_name).rename(f"{self.global_model_file_name}.{self.finished}")
        print(f"Round {self.finished}/{self.rounds}: done", flush=True)


def main(data: str, holdout: str, rounds: str, mode: str) -> None:
    """Run the rounds, with every site in each, and then test at the held-out site."""
    # The server imports this file too, and has no use for timm, which is slow to import.
    from stock_app import recipe, task

    frozen, held_out = {"frozen": True, "recipe": False}[mode], Path(data, holdout)
    folders = sorted(path for path in Path(data).iterdir() if path.is_dir() and path != held_out)
    work = task if frozen else recipe
    model, trained = work.build_model(held_out, frozen, pretrained=True)
    # All the sites work at once, so they divide the cores. With fewer at once, the simulator
    # would start a new process for each site in each round.
    threads = max(torch.get_num_threads() // len(folders), 1)
    with tempfile.TemporaryDirectory() as scratch:
        # The simulator's processes inherit these, and work in other directories.
        paths = [HERE / "loopback", Path(task.__file__).resolve().parents[1]]
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), TMPDIR=scratch)
        for number, folder in enumerate(folders, 1):
            Path(scratch, f"site-{number}").symlink_to(folder.resolve())
        first, last = f"{scratch}/first.pt", f"{scratch}/last.pt"
        torch.save(trained.state_dict(), first)
        job = FedAvgRecipe(
            min_clients=len(folders),
            num_rounds=int(rounds),
            model_persistor=Announcer(
                int(rounds), source_ckpt_file_full_name=first, global_model_file_name=last
            ),
            train_script=str(HERE / "nvflare_site.py"),
            train_args=f"{scratch} {mode} {threads}",
            key_metric="",  # The last model is tested, so none is saved as the best.
        )
        job.execute(SimEnv(num_clients=len(folders), workspace_root=scratch))
        by_round = [torch.load(f"{last}.{n + 1}")["model"] for n in range(int(rounds))]
    if not frozen:
        recipe.score_rounds(model, by_round, held_out)
    trained.load_state_dict(by_round[-1])
    print(f"Test accuracy: {task.accuracy(model, work.load_data(held_out, 'all')):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
