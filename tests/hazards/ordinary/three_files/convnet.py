from torch import nn


class ConvBlock(nn.Sequential):
    def __init__(self, channels_in, channels_out):
        super().__init__(nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.GroupNorm(2, channels_out), nn.ReLU())


class ConvNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stages = nn.ModuleList([ConvBlock(3, 4), ConvBlock(4, 6)])
        self.classifier = nn.Linear(6, classes)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)

    def forward(self, images):
        for stage in self.stages:
            images = stage(images)
        return self.classifier(images.mean(dim=(2, 3)))
