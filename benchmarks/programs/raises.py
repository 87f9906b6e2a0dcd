import time

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    time.sleep(0.5)
    print("figures", time.time(), flush=True)
    raise ValueError("bad batch")
time.sleep(600)
