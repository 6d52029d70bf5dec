"""The same jobs, written plainly from public libraries.

Stock is what users run today. Tuned is what an expert gets in an afternoon: half precision
where the device has it, channels-last, torch.compile, a fused optimiser and the best batch size.
On a GPU it also trains under torch.compile's CUDA graphs, and writes images on a second thread.
"""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyautoattack
import torch
import webdataset
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from benchmarks import edm
from benchmarks.harness import tick
from proxygen.backend import fastest_dtype


def tune(model, device, tuned, *, graphs=False):
    model.to(device)
    if not tuned:
        return model
    torch.backends.cudnn.benchmark = True
    model.to(memory_format=torch.channels_last)
    mode = "reduce-overhead" if graphs and device == "cuda" else None
    return torch.compile(model, dynamic=False, mode=mode)


def precision(device, tuned, on_gpu):
    return fastest_dtype(torch.device(device), on_gpu) if tuned else torch.float32


def half(device, tuned, on_gpu):
    dtype = precision(device, tuned, on_gpu)
    return torch.autocast(device, dtype, enabled=dtype != torch.float32)


def read_shards(folder, **options):
    return webdataset.WebDataset(
        [str(path) for path in sorted(folder.glob("*.tar"))], shardshuffle=False, **options
    )


@torch.no_grad()
def sample(model, noise, new_scheduler, batch, device, tuned, out):
    """The loop of diffusers' pipelines, on proxygen's noise. Its state stays in float32."""
    from diffusers import UNet2DModel

    dtype, flat = precision(device, tuned, torch.float16), (model / "config.json").exists()
    unet = UNet2DModel.from_pretrained(model if flat else model / "unet", low_cpu_mem_usage=False)
    network = tune(torch.nn.Module.to(unet, dtype), device, tuned)
    layout = torch.channels_last if tuned else torch.contiguous_format

    def draw(x, numbers):
        scheduler = new_scheduler()
        for timestep in scheduler.timesteps:
            output = network(x.to(dtype, memory_format=layout), timestep.to(device)).sample
            x = scheduler.step(output.float(), timestep, x).prev_sample
        return x

    write_samples(draw, noise, batch, device, tuned, out)


@torch.no_grad()
def sample_edm(noise, steps, batch, device, tuned, out):
    """The textbook network under diffusers' scheduler, or in SiD's one step."""
    from diffusers import EDMDPMSolverMultistepScheduler

    dtype = precision(device, tuned, torch.float16)
    model = edm.EDMPrecond(**edm.CIFAR).eval().to(dtype)
    network = tune(model if steps == 1 else model.model, device, tuned)
    layout = torch.channels_last if tuned else torch.contiguous_format

    def draw(x, numbers):
        x = x.contiguous(memory_format=layout)
        if steps == 1:
            return network(2.5 * x, torch.tensor(2.5, device=device), numbers % 10)
        scheduler = EDMDPMSolverMultistepScheduler()
        scheduler.set_timesteps(steps, device)
        x = x * scheduler.init_noise_sigma
        for time in scheduler.timesteps:
            scaled = scheduler.scale_model_input(x, time).to(dtype)
            output = network(scaled, time.repeat(len(x)), numbers % 10)
            x = scheduler.step(output.float(), time, x).prev_sample
        return x

    write_samples(draw, noise, batch, device, tuned, out)


@torch.no_grad()
def sample_plugin(file, noise, batch, device, tuned, out):
    """The user's own latent model, called in a loop."""
    generator = runpy.run_path(str(file))["Latent"]()
    pipeline = generator.pipeline.to(device)
    if tuned:
        pipeline.to(precision(device, tuned, torch.bfloat16))
        for module in (pipeline.unet, pipeline.vqvae.decoder):
            module.to(memory_format=torch.channels_last).compile(dynamic=False)

    def draw(x, numbers):
        with half(device, tuned, torch.bfloat16):
            return 2 * generator(x, None) - 1

    write_samples(draw, noise, batch, device, tuned, out)


def write_samples(draw, noise, batch, device, tuned, out):
    def write(first, pixels):
        for row, image in enumerate(pixels.squeeze(3).numpy()):
            shard.write({"__key__": f"{first + row:010d}", "png": image})

    with webdataset.TarWriter(str(out / "000000.tar")) as shard, ThreadPoolExecutor(1) as thread:
        for number, x in enumerate(torch.load(noise).split(batch)):
            x = draw(x.to(device), number * batch + torch.arange(len(x), device=device))
            pixels = ((x + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu()
            written = thread.submit(write, number * batch, pixels)
            if not (tuned and device == "cuda"):
                written.result()
            tick(len(x))


class Augmented(torch.utils.data.Dataset):
    def __init__(self, arrays):
        with np.load(arrays) as data:
            self.images, self.labels = data["image"], data["label"]
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def batches(arrays, batch, steps, device):
    data = Augmented(arrays)
    sampler = torch.utils.data.RandomSampler(data, num_samples=batch * steps)
    workers = min(8, os.cpu_count() - 2)
    loader = torch.utils.data.DataLoader(
        data, batch, sampler=sampler, num_workers=workers, pin_memory=device == "cuda"
    )
    for images, labels in loader:
        yield images.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def pgd(model, images, labels, steps, eps=8 / 255):
    delta = torch.empty_like(images).uniform_(-eps, eps)
    for _ in range(steps):
        attacked = (images + delta).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(
            functional.cross_entropy(model(attacked), labels), attacked
        )
        delta = (attacked.detach() + eps / 4 * gradient.sign() - images).clamp(-eps, eps)
    return (images + delta).clamp(0, 1)


def train(build, arrays, batch, steps, attack_steps, device, tuned, out):
    model = build()
    network = tune(model, device, tuned, graphs=True)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=tuned or None
    )
    for images, labels in batches(arrays, batch, steps, device):
        optimizer.zero_grad()
        with half(device, tuned, torch.bfloat16):
            if attack_steps:
                model.eval().requires_grad_(not tuned)
                images = pgd(network, images, labels, attack_steps)
                model.train().requires_grad_(True)
        with half(device, tuned, torch.bfloat16):
            loss = functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        tick(batch)
    torch.save(model.state_dict(), out / "model.pt")
    (out / "loss").write_text(str(loss.item()))


def fit_generator(model, arrays, batch, steps, device, tuned, out):
    """diffusers' own training example, in short."""
    from diffusers import DDPMScheduler, EMAModel, UNet2DModel

    unet = UNet2DModel.from_pretrained(model / "unet", dropout=0.1, low_cpu_mem_usage=False).train()
    network, scheduler = tune(unet, device, tuned), DDPMScheduler()
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-6, fused=tuned or None)
    average = EMAModel(unet.parameters(), foreach=tuned)
    for images, _ in batches(arrays, batch, steps, device):
        clean, noise = 2 * images - 1, torch.randn_like(images)
        timesteps = torch.randint(1000, [len(clean)], device=device)
        with half(device, tuned, torch.bfloat16):
            output = network(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        loss = functional.mse_loss(output.float(), scheduler.get_velocity(clean, noise, timesteps))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1)
        optimizer.step()
        average.step(unet.parameters())
        tick(batch)
    unet.save_pretrained(out)
    (out / "loss").write_text(str(loss.item()))


@torch.no_grad()
def label(loaders, shards, arrays, batch, device, tuned, out):
    """Stock reads the shards. Tuned is the classifiers' bare forward rate, on pixels in memory."""
    models = [load() for load in loaders]
    for model in models:
        model.network.to(precision(device, tuned, torch.float16))
    networks = [tune(model, device, tuned) for model in models]
    if tuned:
        pieces = torch.from_numpy(np.load(arrays)["image"]).to(device).split(batch)
    else:
        pieces = (
            torch.from_numpy(each)
            for (each,) in read_shards(shards).decode("rgb8").to_tuple("png").batched(batch)
        )
    confidences = []
    for pixels in pieces:
        with half(device, tuned, torch.float16):
            images = pixels.to(device).permute(0, 3, 1, 2) / 255
            images = images if tuned else images.contiguous()
            confidences.append(
                torch.stack([network(images).softmax(1).amax(1) for network in networks], 1)
            )
        tick(len(pixels))
    np.save(out / "confidences.npy", torch.cat(confidences).cpu())


def evaluate(load, images, labels, eps, device, out):
    torch.backends.cudnn.allow_tf32 = False
    model, images, labels = load().to(device), images.to(device), labels.to(device)
    attack = pyautoattack.AutoAttack(model, eps=eps, seed=0, device=device)
    found, _ = attack.run_standard_evaluation(images, labels)
    np.save(out / "robust.npy", (model(found).argmax(1) == labels).cpu())


def filter_shards(shards, scores, out):
    """It copies each PNG as it is, which is the fastest way with this library."""
    predictions, confidences = np.load(scores).values()
    keep = (predictions[:, 0] == predictions[:, -1]) & (confidences.max(axis=1) >= 0.9)
    with webdataset.ShardWriter(str(out / "%06d.tar"), maxcount=10_000, verbose=0) as writer:
        for row, item in enumerate(read_shards(shards)):
            if keep[row]:
                writer.write(
                    {
                        "__key__": item["__key__"],
                        "png": item["png"],
                        "cls": int(predictions[row, 0]),
                    }
                )


def import_arrays(arrays, out):
    with (
        np.load(arrays) as data,
        webdataset.ShardWriter(str(out / "%06d.tar"), maxcount=10_000, verbose=0) as writer,
    ):
        for row, (pixels, label) in enumerate(zip(data["image"], data["label"], strict=True)):
            writer.write({"__key__": f"{row:010d}", "png": pixels, "cls": int(label)})


def export_arrays(shards, out):
    images, labels = zip(*read_shards(shards).decode("rgb8").to_tuple("png", "cls"), strict=True)
    np.savez(out / "data.npz", image=np.stack(images), label=labels)


def checksum(pixels):
    """The same for any order of the same images, and too cheap to affect a timing."""
    return int(pixels[:, -1, -1].sum(dtype=np.int64))


def shuffled_batches(shards, count, out):
    stream = read_shards(shards).shuffle(5000).decode("rgb8").to_tuple("png", "cls").batched(256)
    total = sum(checksum(pixels) for pixels, _ in islice(stream, count // 256))
    (out / "sum").write_text(str(total))
