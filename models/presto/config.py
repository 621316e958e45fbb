"""What Presto takes and how large it is. Reading and checking weights needs this alone, and so no torch."""

from dataclasses import dataclass

from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, RADAR, TERRAIN, WEATHER

INPUTS = (*CHANNELS, "NDVI")

# Names and order are those of the published weights: a group's place selects its learnt code.
GROUPS = {
    "S1": RADAR,
    "S2_RGB": OPTICAL[:3],
    "S2_Red_Edge": OPTICAL[3:6],
    "S2_NIR_10m": ("B08",),
    "S2_NIR_20m": ("B8A",),
    "S2_SWIR": ("B11", "B12"),
    "ERA5": WEATHER,
    "SRTM": TERRAIN,
    "NDVI": ("NDVI",),
}
TERRAIN_GROUP = list(GROUPS).index("SRTM")
LANDCOVER_GROUP = len(GROUPS)
LOCATION_GROUP = LANDCOVER_GROUP + 1

# (centre, scale) of each channel that the model does not take as it is. The weights were trained with 272.15.
NORMALISATION = {
    "VV": (-25.0, 25.0),
    "VH": (-25.0, 25.0),
    "temperature_2m": (272.15, 35.0),
    "total_precipitation": (0.0, 0.03),
    "elevation": (0.0, 2000.0),
    "slope": (0.0, 50.0),
}


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder's size. The defaults are the published model's."""

    width: int = 128
    depth: int = 2
    heads: int = 8
    mlp_ratio: int = 4

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of an encoder's state dict."""
        width = self.width
        hidden = self.mlp_ratio * width
        weights: dict[str, tuple[int, ...]] = {"latlon_embed": (width, 3), "norm": (width,)}
        weights |= {f"eo_patch_embed.{name}": (width, len(bands)) for name, bands in GROUPS.items()}
        for block in range(self.depth):
            weights |= {
                f"blocks.{block}.norm1": (width,),
                f"blocks.{block}.attn.qkv": (3 * width, width),
                f"blocks.{block}.attn.proj": (width, width),
                f"blocks.{block}.norm2": (width,),
                f"blocks.{block}.mlp.fc1": (hidden, width),
                f"blocks.{block}.mlp.fc2": (width, hidden),
            }
        biases = {f"{layer}.bias": shape[:1] for layer, shape in weights.items()}
        weights |= {"dw_embed": (NO_LANDCOVER + 1, width), "channel_embed": (LOCATION_GROUP, width // 4)}
        return biases | {f"{layer}.weight": shape for layer, shape in weights.items()}
