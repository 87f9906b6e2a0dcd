import hydra

hydra.main(version_base=None)(lambda cfg: None)()
