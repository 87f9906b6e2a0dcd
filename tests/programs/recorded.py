"""The program that wrote tests/fixtures/run-format-1."""

import os

import hydra

import orchestrate


@hydra.main(version_base=None)
def main(cfg):
    rank = int(os.environ["RANK"])
    print("hello from", rank)
    orchestrate.log(step=1, loss=0.5)
    assert (cfg.n, rank) != (1, 1) or os.path.exists("fixed"), "the broken point"
    return {"n": cfg.n}


if __name__ == "__main__":
    main()
