_target_: orchestrate.reference.trainer.train
epochs: 15
parallel: ddp # or fsdp, which shards the model and the optimizer
init_from: null # a checkpoint whose weights to start from
accumulate: 1 # parts that each batch is split into, to save memory
clip: 0.0 # the gradient's largest norm; 0 is no limit
precision: auto # fp32, bf16 or fp16; auto is mixed on a GPU and fp32 on the CPU
compile: false
checkpoint_every: 1000 # steps; also at each epoch's end, and at an interruption
keep: 3 # checkpoints, beside the best
evaluate: null # a checkpoint to evaluate, in place of training
total_steps: null # filled in by the task, for the scheduler
