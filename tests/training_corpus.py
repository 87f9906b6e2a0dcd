"""The programs on which the training checks are tested, with what each must get.

A mistake that has a report was written after that public report, in our own code. The others are further shapes of the
same kinds. All were written by a model with the checks at hand, so they are no measure of how unseen mistakes fare.
"""

import ast
import re
from dataclasses import dataclass

from harness import PROGRAMS, log_of

FILES = [f"training_{name}.py" for name in ("mistakes", "designs", "frameworks", "compiled")]
BOTH = (0, 1)


@dataclass(frozen=True)
class Mistake:
    check: str | None  # None if no check finds this kind.
    step: int = 0
    words: str = ""  # The message must have them.
    report: str = ""  # An issue or a pull request on GitHub.
    ranks: tuple[int, ...] = BOTH


def _of(check, **cases):
    return {case: Mistake(check, *facts) for case, facts in cases.items()}


MISTAKES = {
    **_of(
        "replicas_differ",
        forward_through_module=(1, "No forward pass went through the wrapper", "jingyaogong/minimind#854"),
        wrapper_dropped=(1, "Net.body.0.weight and 3 more", "kohya-ss/sd-scripts#924"),
        method_of_the_inner_model=(1, "another method than `forward`", "k2-fsa/icefall#226"),
        unfrozen_after_wrapping=(23, "Net.body.0.weight and Net.body.0.bias"),
        adapter_added_after_wrapping=(1, "Wrap it again", "iCog-Labs-Dev/PC-Transformers#135"),
        one_rank_clips=(1, "if rank == 0"),
        one_rank_schedules=(11, "if rank == 0"),
        one_rank_loads=(0, "from the start"),
        sync_set_only_for_backward=(1, "no_sync", "karpathy/build-nanogpt#30"),
        moved_after_wrapping=(11, "optimizer.step()", "pytorch/pytorch#104336"),
        lightning_unfreezes_its_backbone=(11, "Wrap it again", "Lightning-AI/pytorch-lightning#20340"),
        trainer_loss_on_the_unwrapped_model=(1, "No forward pass went through the wrapper", "huggingface/trl#7245"),
        accelerate_clips_on_the_main_process=(1, "if rank == 0"),
        compiled_and_bypassed=(1, "No forward pass went through the wrapper"),
    ),
    **_of(
        "not_finite",
        bad_batch_on_one_rank=(11, "it began on rank 1, and has spread to rank 0", "", (1,)),
        scaler_skips_for_ever=(7, "the loss became NaN", "deepinsight/insightface#2262"),
        adam_in_half_precision=(1, "the values of Net.body.0.weight"),
        gradient_of_a_root_at_zero=(8, "suspect a gradient"),
        trainer_hides_a_nan=(13, "it began on rank 1", "huggingface/trl#6702", (1,)),
    ),
    **_of(
        "same_batches",
        no_distributed_sampler=(1, "DistributedSampler", "binbinao/physicsnemo-from-zero-to-one#143"),
        stream_not_sharded=(1, "shard a stream by rank", "2toinf/X-VLA#90"),
        batches_drawn_with_one_seed=(1, "add the rank to the seed"),
        sampler_with_the_wrong_rank=(1, "ranks 0-1 trained on the same data"),
        fsdp_without_a_sampler=(1, "ranks 0-1 trained on the same data"),
        lightning_stream_not_sharded=(1, "shard a stream by rank", "Lightning-AI/pytorch-lightning#15734"),
    ),
    **_of(
        "same_order",
        no_set_epoch=(9, "sampler.set_epoch(epoch)", "pytorch/pytorch#31771"),
        set_epoch_on_another_sampler=(9, "sampler.set_epoch(epoch)", "open-mmlab/mmcv#478"),
        endless_loop_over_one_epoch=(9, "yield from loader", "rosinality/stylegan2-pytorch#319"),
        new_sampler_in_each_epoch=(9, "DistributedSampler"),
        seeded_in_each_epoch=(9, "Seed once"),
        own_sampler_with_a_fixed_seed=(9, "Shuffled began to repeat"),
    ),
    **_of(
        "same_augmentation",
        one_seed_for_all_workers=(1, "torch's generator for Augmented", "huggingface/transformers#37932"),
        worker_seed_without_the_rank=(1, "numpy's generator", "open-mmlab/mmdetection#2111"),
        loader_generator_with_one_seed=(1, "Python's `random`", "NVIDIA-BioNeMo/nvSubquadratic#140"),
        generator_in_the_dataset=(1, "`dataset.noise.generator`"),
        lightning_workers_not_seeded_by_rank=(1, "workers=True", "Lightning-AI/pytorch-lightning#6960"),
    ),
    **_of(
        "not_optimized",
        layers_in_a_list=(1, "nn.ModuleList", "asyml/texar-pytorch#72"),
        head_replaced_after_the_optimizer=(1, "Net.head.weight and Net.head.bias", "openvinotoolkit/nncf#327"),
        left_out_of_the_groups=(1, "Positioned.position,", "DocF/multispectral-object-detection#77"),
        parameters_in_a_list=(1, "Scaled.scales[0] and Scaled.scales[1]"),
        optimizer_of_another_copy=(1, "and 3 more"),
        sharded_after_the_optimizer=(1, "sharding"),
        lightning_optimizes_one_part=(1, "Classifier.net.head.weight", "zjunlp/HVPNeT#5"),
    ),
    **_of(
        "gradients_kept",
        no_zero_grad=(1, "optimizer.zero_grad()", "wenet-e2e/wekws#73"),
        zero_grad_once_an_epoch=(1, "Net.body.0.weight", "pytorch/pytorch#47175"),
        no_zero_grad_under_the_scaler=(1, "scaler.step(optimizer)", "facebookresearch/nwm#16"),
        discriminator_never_cleared=(1, "of_critic.step()", "Hsintien-Ng/idinvert_pytorch-reproduced#1"),
        lightning_without_zero_grad=(1, "optimizer.zero_grad()"),
    ),
    **_of(
        "eval_mode",
        train_called_only_before_the_loop=(9, "in validate: model.eval()", "lyakaap/VAT-pytorch#7"),
        validation_in_mid_epoch=(76, "BatchNorm1d", "wkentaro/pytorch-fcn#56"),
        validation_after_each_full_batch=(2, "Functional began to train in eval mode"),
        lightning_hook_leaves_eval_mode=(9, "Dropout"),
    ),
    **_of(
        "zero_lr",
        schedule_shorter_than_the_run=(41, "50 steps since", "SafeAILab/EAGLE#107"),
        schedule_of_epochs_stepped_in_each_batch=(23, "once an epoch", "Lornatang/SRGAN-PyTorch#1"),
        schedule_that_ends_late=(416, "208 steps since"),
        schedule_of_one_epoch=(9, "16 steps since"),
        trainer_with_a_short_schedule=(9, "real number of steps", "huggingface/transformers#24088"),
        accelerate_schedule_runs_twice_as_fast=(17, "once for each rank", "allenai/open-instruct#646"),
    ),
    **_of(
        None,
        samplers_with_different_seeds=(0, "", "NVlabs/LongLive#71"),
        stream_with_a_fixed_seed=(0, ""),
        cleared_in_each_micro_batch=(0, "", "bytetriper/RAE#67"),
        validation_in_train_mode=(0, "", "pliang279/MultiBench#26"),
        cosine_that_rises_again=(0, "", "ContextualAI/HALOs#33"),
        optimizer_never_steps=(0, "", "ClementPinard/SfmLearner-Pytorch#5"),
    ),
}


def _cases_in(program):
    functions = [each for each in ast.parse((PROGRAMS / program).read_text()).body if isinstance(each, ast.FunctionDef)]
    return [each.name for each in functions if not each.name.startswith("_")]


CASES = [case for program in FILES for case in _cases_in(program)]
RIGHT = [case for case in CASES if case not in MISTAKES]


def sweep(project, cases, *settings):
    """Run these cases on two ranks, and return their jobs by case."""
    program = project.copy("training_cases.py", "training_parts.py", *FILES)
    launch = project.start("-l", "-n2", "--script", program, f"+case={','.join(cases)}", *settings, "--", "${case}")
    launch.ends(None, timeout=1100)
    return project.cases()


def results_of(job):
    """Return what each rank has said of its weights and generators, and of the compiler's graphs."""
    return [re.findall(r"(?m)^(?:checksum|graph) .*", log_of(job, f"rank{rank}.out")) for rank in BOTH]
