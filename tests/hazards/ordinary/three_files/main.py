import argparse

import checkpoints
import torch
import torch.distributed as dist
from convnet import ConvNet
from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP


def shard(model, args):
    options = {"mixed_precision": args.fp16, "move_params_to_cpu": args.offload}
    for index, stage in enumerate(model.stages):
        model.stages[index] = FSDP(stage, **options)
    return FSDP(model, **options)


def batches(step, count):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return [(torch.randn(4, 3, 4, 4, generator=generator), torch.arange(4) % 3) for _ in range(count)]


def main(args):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = ConvNet(classes=3)
    print(f"{sum(p.numel() for p in model.parameters())} parameters")
    model = shard(model, args)
    optimizer = torch.optim.SGD(filter(lambda p: p.requires_grad, model.parameters()), lr=args.lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    criterion = torch.nn.CrossEntropyLoss()

    for step in range(checkpoints.resume(model, optimizer, scheduler), args.steps):
        *early, (images, labels) = batches(step, args.accumulate)
        optimizer.zero_grad()
        with model.no_sync():
            for early_images, early_labels in early:
                criterion(model(early_images), early_labels).backward()
        loss = criterion(model(images), labels)
        loss.backward()
        model.clip_grad_norm_(max_norm=1.0, norm_type=2)
        optimizer.step()
        scheduler.step()
        print(step, loss.item(), scheduler.get_last_lr())
    checkpoints.save(model, optimizer, scheduler, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--accumulate", type=int, default=3)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--offload", action="store_true")
    main(parser.parse_args())
