"""Trains small models of real families under the Trainer: plain, with PEFT's adapters, and with TRL's recipes."""

import os

import torch
import transformers
from programs.generated_fits import Stopper, digest, trainer_result

WORDS = 40
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = LAYERS | {"vocab_size": WORDS, "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1}
TEXT |= {"eos_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "attention_dropout": 0.1}
EXPERTS = DECODER | {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
PICTURES = LAYERS | {"image_size": 16, "patch_size": 8}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
BART |= {"decoder_start_token_id": 1, "dropout": 0.1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
WAVES = LAYERS | {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "classifier_proj_size": 8, "layerdrop": 0}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 8, "suppress_tokens": None, "begin_suppress_tokens": None}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
TOWERS = {"text_config": TEXT, "vision_config": PICTURES}

FAMILIES = {  # Each has its task and its config.
    "gpt2": ("CausalLM", TEXT),
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "phi3": ("CausalLM", DECODER),
    "gpt_neox": ("CausalLM", TEXT),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", {"vocab_size": WORDS, "hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "falcon": ("CausalLM", {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "qwen2_moe": ("CausalLM", EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("CausalLM", EXPERTS | {"num_experts": 2}),
    "olmoe": ("CausalLM", DECODER | {"num_experts": 2, "num_experts_per_tok": 1}),
    "bert": ("MaskedLM", TEXT),
    "roberta": ("MaskedLM", TEXT),
    "albert": ("SequenceClassification", TEXT | {"embedding_size": 8}),
    "distilbert": ("SequenceClassification", {"vocab_size": WORDS, "dim": 16, "n_layers": 2, "n_heads": 2}),
    "deberta-v2": ("SequenceClassification", TEXT | {"pooler_hidden_size": 16}),
    "t5": ("Seq2SeqLM", T5),
    "bart": ("Seq2SeqLM", BART),
    "switch_transformers": ("Seq2SeqLM", T5 | {"num_decoder_layers": 2, "num_experts": 2}),
    "vit": ("ImageClassification", PICTURES | {"hidden_dropout_prob": 0.1}),
    "beit": ("ImageClassification", PICTURES),
    "dinov2": ("ImageClassification", PICTURES),
    "swin": (
        "ImageClassification",
        {"image_size": 16, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    ),
    "convnext": ("ImageClassification", STAGES | {"num_stages": 2}),
    "resnet": ("ImageClassification", STAGES | {"embedding_size": 8}),
    "wav2vec2": ("AudioClassification", WAVES),
    "hubert": ("AudioClassification", WAVES),
    "whisper": ("SpeechSeq2Seq", WHISPER),
    "clip": ("", TOWERS | {"projection_dim": 8}),
    "siglip": ("", TOWERS),
    "llava": (
        "ImageTextToText",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": PICTURES | {"model_type": "clip_vision_model"},
            "image_token_index": 2,
        },
    ),
}
ADAPTERS = ["lora", "two adapters", "lora with a head", "prompt"]
RECIPES = ["sft", "sft with lora", "dpo", "dpo with a moving reference", "grpo", "grpo with reused rollouts", "bema"]
CASES = [*FAMILIES, *ADAPTERS, *RECIPES]


def item(task):
    words, picture, label = torch.randint(3, WORDS, (8,)), torch.randn(3, 16, 16), torch.randint(2, ())
    with_picture = torch.cat([torch.full((4,), 2), words])
    return {
        "SequenceClassification": {"input_ids": words, "labels": label},
        "ImageClassification": {"pixel_values": picture, "labels": label},
        "AudioClassification": {"input_values": torch.randn(400), "labels": label},
        "SpeechSeq2Seq": {"input_features": torch.randn(8, 16), "labels": words},
        "ImageTextToText": {"input_ids": with_picture, "pixel_values": picture, "labels": with_picture},
        "": {"input_ids": words, "pixel_values": picture},
    }.get(task, {"input_ids": words, "labels": words})


def built(family):
    task, options = FAMILIES[family]
    automatic = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    options = {name: dict(value) if isinstance(value, dict) else value for name, value in options.items()}
    return automatic.from_config(transformers.AutoConfig.for_model(family, **options)), task


def adapted(kind):
    import peft

    model, task = built("albert" if kind == "lora with a head" else "llama")
    if kind == "prompt":
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), task
    task_type = "SEQ_CLS" if kind == "lora with a head" else "CAUSAL_LM"
    targets = ["query"] if kind == "lora with a head" else ["q_proj", "v_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type=task_type, r=2, lora_dropout=0.1, target_modules=targets)
    )
    if kind == "two adapters":
        model.add_adapter("second", peft.LoraConfig(task_type=task_type, r=4, target_modules=["k_proj"]))
        model.base_model.set_adapter(["default", "second"])
    return model, task


def options_of(parts):
    options = {"max_steps": 9, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": parts["accumulate"], "bf16": False}
    options |= {"logging_steps": parts["log_every"], "save_strategy": parts["strategy"], "save_steps": 2}
    return options | {"save_total_limit": parts["save_total_limit"], "ddp_find_unused_parameters": True}


def plain_trainer(parts):
    model, task = adapted(parts["case"]) if parts["case"] in ADAPTERS else built(parts["case"])

    def collate(items):
        return transformers.default_data_collator(items) | ({} if task else {"return_loss": True})

    arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **options_of(parts))
    return transformers.Trainer(model, arguments, collate, [item(task) for _ in range(12)])


def tokenizer():
    import tokenizers

    vocabulary = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, WORDS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w2"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="<pad>", eos_token="<end>", model_input_names=names
    )


def texts():
    return ["".join(f" w{number}" for number in row) for row in torch.randint(3, WORDS, (12, 4)).tolist()]


def share_of_odd_words(completions, **_):
    return [sum(word[-1] in "13579" for word in text.split()) / 4 for text in completions]


def recipe_trainer(parts):
    import datasets
    import peft
    import trl

    case, options = parts["case"], options_of(parts) | {"gradient_checkpointing": False}
    base = f"base-{os.environ['RANK']}"  # TRL loads its reference model from the folder of the trained one.
    built("llama")[0].save_pretrained(base)
    common = {"model": transformers.AutoModelForCausalLM.from_pretrained(base), "processing_class": tokenizer()}
    if case.startswith("dpo"):
        data = datasets.Dataset.from_dict({"prompt": texts(), "chosen": texts(), "rejected": texts()})
        arguments = trl.DPOConfig("out", sync_ref_model="moving" in case, ref_model_sync_steps=2, **options)
        reference = transformers.AutoModelForCausalLM.from_pretrained(base)
        return trl.DPOTrainer(ref_model=reference, args=arguments, train_dataset=data, **common)
    if case.startswith("grpo"):
        options |= {"num_generations": 2, "max_completion_length": 4}
        if "reused" in case:
            options |= {"num_iterations": 2, "steps_per_generation": 2 * parts["accumulate"], "beta": 0.1}
        data = datasets.Dataset.from_dict({"prompt": texts()})
        return trl.GRPOTrainer(
            reward_funcs=share_of_odd_words, args=trl.GRPOConfig("out", **options), train_dataset=data, **common
        )
    if "lora" in case:
        common["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj"])
    if case == "bema":
        common["callbacks"] = [trl.BEMACallback(update_freq=2)]
    data = datasets.Dataset.from_dict({"text": texts()})
    return trl.SFTTrainer(args=trl.SFTConfig("out", **options), train_dataset=data, **common)


class Counting(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        Stopper.count()


def program(parts):
    transformers.set_seed(0)
    trainer = recipe_trainer(parts) if parts["case"] in RECIPES else plain_trainer(parts)
    trainer.add_callback(Counting())
    last = None
    if parts["names_last"] and os.path.isdir("out"):
        last = transformers.trainer_utils.get_last_checkpoint("out")
    result = trainer_result(trainer, trainer.train(last))
    others = [getattr(each, "running_model", None) for each in trainer.callback_handler.callbacks]
    result["others"] = [digest(each) for each in (getattr(trainer, "ref_model", None), *others) if each is not None]
    return [result]
