"""The few small functions that a rewrite adds to a file, where torch has no single call with fairscale's meaning.

`$name` stands for an emitted name or another helper. They are laid out for 88 columns.
"""

_AUTO_WRAP = '''
def $NAME(module, policy, wrap_root=True, **options):
    """Wrap the submodules that the policy picks, children first."""

    def picks(part, recurse, size):
        return policy(ARGUMENTS)

    def visit(part):
        size, wrapped = sum(p.numel() for p in part.parameters()), 0
        if not picks(part, True, size):
            return part, 0
        for name, child in part.named_children():
            child, child_size = visit(child)
            setattr(part, name, child)
            wrapped += child_size
        if picks(part, False, size - wrapped) and (wrap_root or part is not module):
            return $wrap(part, **options), size
        return part, wrapped

    return visit(module)[0]
'''

HELPERS = {
    "checkpoint_in_place": '''
def $checkpoint_in_place(module, offload_to_cpu=False):
    """Recompute activations in the backward pass, keeping class, hooks and names."""
    module.forward = $partial($run_checkpointed, module.forward, offload_to_cpu)
    return module
''',
    "run_checkpointed": """
def $run_checkpointed(forward, offload_to_cpu, /, *args, **kwargs):
    # Only positional tensors are offloaded, and get their GPU's random state back.
    def run(*values):
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        return forward(*values[: len(args)], **named)

    with $save_on_cpu(pin_memory=True) if offload_to_cpu else $nullcontext():
        return $checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
""",
    "shard": '''
def $shard(module, **options):
    """Shard a module. Parameters that a step leaves out get zero gradients."""
    $fully_shard(module, **options)
    module.set_reduce_scatter_unused_params(True, recurse=False)
    return module
''',
    "casting_inputs": '''
def $casting_inputs(mp_policy=None, **options):
    """The options for the root, which alone casts its inputs."""
    if mp_policy is not None:
        options["mp_policy"] = $replace(mp_policy, cast_forward_inputs=True)
    return options
''',
    "auto_wrap": _AUTO_WRAP.replace("NAME", "auto_wrap").replace("ARGUMENTS", "part, recurse, size"),
    # The project's own policy functions keep their signature.
    "auto_wrap_by_function": _AUTO_WRAP.replace("NAME", "auto_wrap_by_function").replace(
        "ARGUMENTS", "module=part, recurse=recurse, unwrapped_params=size, module_is_root=part is module"
    ),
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
    """Load whole tensors. Unlike set_model_state_dict, this notices missing keys."""
    shards = dict(state_dict)
    for name, own in model.state_dict().items():
        whole = shards.get(name)
        if isinstance(own, $DTensor) and not isinstance(whole, $DTensor | None):
            layout = own.device_mesh, own.placements
            shards[name] = $distribute_tensor(whole.data, *layout, src_data_rank=None)
    return model.load_state_dict(shards, strict=strict)
''',
    "clip_sharded_grad_norm_": '''
def $clip_sharded_grad_norm_(model, max_norm, norm_type=2.0):
    """Clip by the norm over all ranks, also with offloaded or empty shards."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    mesh = grads[0].device_mesh
    shards = [grad.to_local() for grad in grads if grad.to_local().numel()]
    own = $torch.nn.utils.get_total_norm(shards, norm_type).to(mesh.device_type)
    norms = $DTensor.from_local(own.reshape(1), mesh, [$Shard(0)]).full_tensor()
    total = $torch.linalg.vector_norm(norms, float(norm_type))
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for shard in shards:
        shard.mul_(scale.to(shard.device))
    return total
''',
    "gather_optimizer_state": '''
def $gather_optimizer_state(model, optimizer):
    """Call on every rank. Rank 0 gets the whole state, and the others None."""
    if not optimizer.state:  # torch would fill it by taking a step.
        return optimizer.state_dict()
    on_gpu = $torch.distributed.get_backend() != "gloo"
    options = $StateDictOptions(full_state_dict=True, cpu_offload=on_gpu)
    state_dict = $get_optimizer_state_dict(model, optimizer, options=options)
    return state_dict if $torch.distributed.get_rank() == 0 else None
''',
    "own_optimizer_state": '''
def $own_optimizer_state(model, optimizer):
    """For one file per rank: rank 0 gets the whole state, the others the settings."""
    settings = {"param_groups": optimizer.state_dict()["param_groups"]}
    return $gather_optimizer_state(model, optimizer) or settings
''',
    "load_optimizer_state": '''
def $load_optimizer_state(model, optimizer, state_dict):
    """Give each rank its shard of the optimizer state that rank 0 holds."""
    state = (state_dict or {}).get("state")
    if state == {}:
        optimizer.load_state_dict(state_dict)
    elif any(isinstance(key, int) for key in state or ()):
        raise ValueError("Optimizer state in the old format: use `fs-migrate convert`.")
    else:
        options = $StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        whole = state_dict if state else {}
        $set_optimizer_state_dict(model, optimizer, whole, options=options)
''',
}
PREFERRED_NAMES = {"auto_wrap_by_function": "auto_wrap"}
