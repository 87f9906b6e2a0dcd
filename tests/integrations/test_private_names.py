"""Each private name of Lightning and transformers that we use is still there.

The trainings run without our patches, which would add some of these names themselves.
"""

import ast
import re

import pytest
from harness import ROOT

# Each key is an expression for an object of a running training, in tests/programs/private_names.py.
# A public name is listed where its class is private, or where we would not notice its loss.
USED = {
    "lightning": {
        "lightning.pytorch.loops.fit_loop": "_FitLoop",
        "lightning.pytorch.loops.fit_loop.RestartStage": "RESTARTED_MID_EPOCH",
        "lightning.pytorch.loops.training_epoch_loop": "_TrainingEpochLoop",
        "lightning.pytorch.loops.fetchers": "_DataFetcher",
        "lightning.pytorch.trainer.connectors.checkpoint_connector": "_CheckpointConnector",
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector": "_LoggerConnector",
        "lightning.pytorch.utilities.combined_loader": "_SUPPORTED_MODES",
        "trainer": "_run_stage _checkpoint_connector _logger_connector",
        "trainer._checkpoint_connector": """
            _restore_modules_and_callbacks _loaded_checkpoint _ckpt_path resume_start restore_model restore_datamodule
            restore_callbacks restore_precision_plugin_state restore_loops restore_optimizers_and_schedulers
            restore_training_state
        """,
        "trainer._logger_connector": """
            _callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx log_metrics
        """,
        "trainer.fit_loop": """
            _combined_loader _combined_loader_states_to_load _data_fetcher _last_train_dl_reload_epoch
            _should_reload_train_dl _skip_backward _restarting _restart_stage _loaded_from_state_dict
            _resuming_from_checkpoint max_batches setup_data run on_advance_start
        """,
        "trainer.fit_loop.epoch_loop": "_results _restarting _restart_stage reset advance",
        "trainer.fit_loop.epoch_loop.val_loop": "_combined_loader _restarting _restart_stage setup_data",
        "trainer.fit_loop._combined_loader": "_iterator _mode _state_dicts _load_state_dicts",
        "trainer.fit_loop._combined_loader._iterator": "iterators reset",
        "trainer.fit_loop._data_fetcher": "fetched done batches prefetch_batches iterator reset",
        "trainer.lightning_module": """
            _metric_attributes _current_fx_name _compiler_ctx _fabric _fabric_optimizers _hparams_name
        """,
        "trainer.checkpoint_callback": "_last_global_step_saved _defer_save_until_validation current_score",
        "lightning.pytorch.callbacks.ThroughputMonitor(len)": "_t0s _throughputs",
        "lightning.pytorch.strategies.launchers._MultiProcessingLauncher(trainer.strategy)": "_start_method",
        "lightning.pytorch.loggers.CSVLogger('logs')": "_get_next_version _experiment _version",
        "lightning.pytorch.loggers.CSVLogger('logs').experiment": "_fs metrics_keys metrics_file_path",
        "lightning.pytorch.loggers.TensorBoardLogger('logs')": "_get_next_version _experiment _version",
        "torchmetrics.SumMetric()": "_defaults _update_count",
        "torch.compile(torch.nn.Identity(), backend='eager')": "_orig_mod",
    },
    "hugging_face": {
        "trainer": """
            _save_checkpoint _get_output_dir _load_from_checkpoint _load_optimizer_and_scheduler _load_callback_state
            _load_rng_state _issue_warnings_after_load _maybe_log_save_evaluate _total_loss_scalar _tr_loss
            _globalstep_last_logged _initial_global_step _initial_num_input_tokens_seen _eval_dataloaders current_flos
            get_batch_samples set_initial_training_values get_resumed_dataloader
        """,
        "transformers.trainer": "speed_metrics",
        "trainer._eval_dataloaders['eval'].base_dataloader": "_iterator",
        "locals_of(accelerate.data_loader.DataLoaderShard.__iter__)": "next_batch",
        "attributes_in_source('trl', 'trainer/grpo_trainer.py')": "_last_loaded_step",
    },
}
OURS = {"_Fit", "_TrainCall", "_is_held", "_is_stopping"}  # Our own names that the code has as texts.
PRIVATE = re.compile(r"_[A-Za-z]\w*")


@pytest.mark.slow
@pytest.mark.parametrize("framework", USED)
def test_each_name_is_where_it_was(job, framework):
    names = {owner: text.split() for owner, text in USED[framework].items()}
    names["trainer"].append("_never_there")
    assert job("missing_names", framework=framework, names=names).unbroken() == ["trainer._never_there"]


def private_names_in(tree):
    """Return the private attributes that the code takes of others' objects, also by a text as in `getattr`."""
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            used.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
    return set(filter(PRIVATE.fullmatch, used))


@pytest.mark.parametrize("framework", USED)
def test_the_list_has_each_private_name_that_our_code_uses(framework):
    listed = set(" ".join(USED[framework].values()).split())
    used = set()
    for path in (ROOT / "orchestrate/integrations" / framework).glob("*.py"):
        used |= private_names_in(ast.parse(path.read_text()))
    assert used - OURS == set(filter(PRIVATE.fullmatch, listed))
