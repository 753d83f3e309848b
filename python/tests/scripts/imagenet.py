"""ResNet-50 as in pytorch/examples/imagenet: workers, pinned memory, AMP, cudnn.benchmark."""

import sys

import torch
import torchvision
from torchvision import transforms

torch.manual_seed(0)
torch.backends.cudnn.benchmark = sys.argv[1] == "benchmark"
data = torchvision.datasets.FakeData(32 * 8, (3, 224, 224), 1000, transforms.ToTensor())
loader = torch.utils.data.DataLoader(data, batch_size=32, num_workers=2, pin_memory=True)
model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
for _ in range(2):
    for images, target in loader:
        images, target = images.cuda(non_blocking=True), target.cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"> loss {loss.item():.4f}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
