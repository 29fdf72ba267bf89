"""The few small functions that a rewrite adds to a file, where torch has no single call with fairscale's meaning.

`$name` stands for an emitted name or another helper.
"""

HELPERS = {
    "checkpoint_in_place": '''
def $checkpoint_in_place(module, offload_to_cpu=False):
    """Recompute the module's activations in the backward pass. Its class, hooks and parameter names stay."""
    module.forward = $partial($run_checkpointed, module.forward, offload_to_cpu)
    return module
''',
    "run_checkpointed": """
def $run_checkpointed(forward, offload_to_cpu, /, *args, **kwargs):
    # Only positional tensors are offloaded, and have their GPU's random state restored.
    def run(*values):
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    with $save_on_cpu(pin_memory=True) if offload_to_cpu else $nullcontext():
        return $checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
""",
    "shard": '''
def $shard(module, **options):
    """Shard a module. Parameters that a step does not use get zero gradients, so they still decay."""
    $fully_shard(module, **options).set_reduce_scatter_unused_params(True, recurse=False)
    return module
''',
    "casting_inputs": '''
def $casting_inputs(mp_policy=None, **options):
    """The options for the root, which alone casts its inputs."""
    if mp_policy is not None:
        options["mp_policy"] = $replace(mp_policy, cast_forward_inputs=True)
    return options
''',
    "auto_wrap": '''
def $auto_wrap(module, policy, wrap_root=True, **options):
    """Wrap the submodules that the policy picks, children first."""

    def visit(part):
        size, wrapped_size = sum(p.numel() for p in part.parameters()), 0
        if policy(module=part, recurse=True, nonwrapped_numel=size):
            for name, child in part.named_children():
                child, child_size = visit(child)
                setattr(part, name, child)
                wrapped_size += child_size
            is_picked = policy(module=part, recurse=False, nonwrapped_numel=size - wrapped_size)
            if is_picked and (wrap_root or part is not module):
                return $wrap(part, **options), size
        return part, wrapped_size

    return visit(module)[0]
''',
    "no_sync": '''
@$contextmanager
def $no_sync(model):
    """Accumulate gradients on each rank, without reducing them."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)
''',
    "load_full_state_dict": '''
def $load_full_state_dict(model, state_dict, strict=True):
    """Load whole tensors into a sharded model. Unlike set_model_state_dict, this notices missing keys."""
    shards = dict(state_dict)
    for name, own in model.state_dict().items():
        whole = shards.get(name)
        if isinstance(own, $DTensor) and whole is not None and not isinstance(whole, $DTensor):
            shards[name] = $distribute_tensor(whole.detach(), own.device_mesh, own.placements, src_data_rank=None)
    return model.load_state_dict(shards, strict=strict)
''',
    "clip_sharded_grad_norm_": '''
def $clip_sharded_grad_norm_(model, max_norm, norm_type=2.0):
    """Clip by the norm over all ranks. Unlike torch's function, this takes offloaded and empty shards."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    shards, mesh = [grad.to_local() for grad in grads], grads[0].device_mesh
    own = $torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], norm_type)
    norms = $DTensor.from_local(own.to(mesh.device_type).reshape(1), mesh, [$Shard(0)]).full_tensor()
    total = $torch.linalg.vector_norm(norms, float(norm_type))
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0).to(shards[0].device)
    for shard in shards:
        shard.mul_(scale)
    return total
''',
    "gather_optimizer_state": '''
def $gather_optimizer_state(model, optimizer):
    """The whole optimizer state on rank 0, and an empty dict on the others. Every rank must call it."""
    if not optimizer.state:  # torch would fill it by taking a step.
        return optimizer.state_dict()
    options = $StateDictOptions(full_state_dict=True, cpu_offload=True)
    return $get_optimizer_state_dict(model, optimizer, options=options)
''',
    "load_optimizer_state": '''
def $load_optimizer_state(model, optimizer, state_dict):
    """Give each rank its shard of the optimizer state that rank 0 holds."""
    if state_dict and not state_dict["state"]:
        optimizer.load_state_dict(state_dict)
    elif state_dict and any(isinstance(key, int) for key in state_dict["state"]):
        raise ValueError("This optimizer state is in the old format. Run `fs-migrate convert` on it.")
    else:
        options = $StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        $set_optimizer_state_dict(model, optimizer, state_dict or {}, options=options)
''',
}

# The project's own policy functions keep their signature.
HELPERS["auto_wrap_by_function"] = (
    HELPERS["auto_wrap"]
    .replace("$auto_wrap", "$auto_wrap_by_function")
    .replace(
        "nonwrapped_numel=size - wrapped_size", "unwrapped_params=size - wrapped_size, module_is_root=part is module"
    )
    .replace("nonwrapped_numel=size", "unwrapped_params=size, module_is_root=part is module")
)
PREFERRED_NAMES = {"auto_wrap_by_function": "auto_wrap"}
