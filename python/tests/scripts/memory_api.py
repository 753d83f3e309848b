"""The statistics and small calls that libraries and training loops use."""

import torch

x = torch.ones(1 << 24, device="cuda")
stats = torch.cuda.memory_stats()
print(f"> {sorted(stats)}")
for call in [
    "torch.cuda.get_allocator_backend()",
    "torch.cuda.memory_stats()['num_alloc_retries']",
    "torch.cuda.reset_peak_memory_stats()",
    "torch.cuda.reset_max_memory_allocated()",
    "torch.cuda.reset_accumulated_memory_stats()",
    "len(torch.cuda.memory_snapshot())",
    "torch.cuda.memory._dump_snapshot('s.pickle')",
    "torch.cuda.memory._record_memory_history(enabled=None)",
    "len(torch.cuda.memory_summary())",
    "len(torch.cuda.host_memory_stats())",
    "torch.cuda.ipc_collect()",
    "torch.cuda.get_per_process_memory_fraction()",
    "torch.accelerator.max_memory_allocated()",
    "torch.accelerator.get_memory_info()[1]",
    "torch.accelerator.reset_accumulated_memory_stats()",
    "torch.accelerator.empty_cache()",
    "torch._C._cuda_attach_out_of_memory_observer(print)",
    "torch.cuda.memory._set_allocator_settings('max_split_size_mb:128')",
    "x.is_shared()",
    "x.untyped_storage().resize_(0).size()",
]:
    try:
        print(f"ok {call} = {eval(call)}")
    except Exception as error:
        print(f"> {call}: {type(error).__name__}: {str(error)[:70]}")
