"""RGB colors shared by the renderers."""

RED = (214, 48, 49)
GREEN = (0, 168, 84)
LIGHT_GRAY = (200, 204, 212)
TEXT_COLOR = (40, 46, 56)
BACKGROUND_COLOR = (247, 248, 250)
CATEGORICAL_COLORS = (
    *((31, 119, 180), (240, 125, 20), (148, 103, 189), (23, 170, 180)),
    *((200, 80, 150), (140, 86, 75), (120, 140, 30), (70, 80, 100)),
)
