"""Draw the headline's times as an SVG."""

from benchmarks.model import Results

COLOURS = {"mapmill": "#2f6fe4", "plain": "#d98e04", "pyspark": "#8a94a6"}
NAMES = {"mapmill": "Mapmill", "plain": "plain script", "pyspark": "PySpark"}
LEFT, ROOM, BAR = 90, 420, 16


def draw(results: Results) -> str:
    longest_s = max(case[label].wall_s for case in results.values() for label in COLOURS)
    marks, y = [], 8
    for name, case in results.items():
        marks.append(f'<text x="8" y="{y + 28}" font-weight="bold">{name}</text>')
        for label, colour in COLOURS.items():
            text = f"{case[label].wall_s:.1f} s {NAMES[label]}"
            width = max(ROOM * case[label].wall_s / longest_s, 1)
            marks.append(
                f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'
            )
            marks.append(f'<text x="{LEFT + width + 6:.0f}" y="{y + 11}">{text}</text>')
            y += BAR
        y += 12
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])
