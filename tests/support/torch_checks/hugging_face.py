"""transformers' Trainer, and generation with a static cache, on a small random model."""

import tempfile

import torch
import transformers

from support.torch_checks import both, run_checks
from support.torch_checks.helpers import assert_pooled


def small_model():
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config).cuda()


@both
def trainer():
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 32))]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, max_steps=6, logging_steps=1, report_to=[], skip_memory_metrics=False
        )
        trainer = transformers.Trainer(small_model(), options, train_dataset=rows)
        trainer.train()
    assert_pooled()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@both
def static_cache_generation():
    model, prompt = small_model().eval(), torch.randint(3, 256, (2, 8)).cuda()
    options = {"cache_implementation": "static", "do_sample": False, "max_new_tokens": 12}
    tokens = [model.generate(prompt, **options).tolist() for _ in range(2)]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert_pooled()
    return tokens


if __name__ == "__main__":
    run_checks()
