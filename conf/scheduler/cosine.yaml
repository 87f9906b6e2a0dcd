_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${task.total_steps}
