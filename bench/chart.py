"""The chart of docs/performance.md, as an SVG that reads on a light page and on a dark one."""

from bench.cases import CASES, EVENT

_PANELS = {"light": EVENT, "events": EVENT, "coalesce": EVENT, "open": "KB/stream"}
_LABELS = {
    "gateway": "gateway",
    "coalesce": "gateway, coalescing",
    "everything": "gateway, every feature",
    "nginx": "nginx",
    "caddy": "Caddy",
    "plain": "plain relay",
    "litellm": "LiteLLM",
}
_LEFT, _LONGEST, _ROW = 170, 400, 22
_OURS, _THEIRS, _INK = "#2f81f7", "#9aa4af", "#768390"


def draw(results):
    parts, y = [], 0
    for name, figure in _PANELS.items():
        values = {_LABELS[who]: figures[figure] for who, figures in results.get(name, {}).items() if who in _LABELS}
        if not values:
            continue
        y += _ROW * 1.4
        parts.append(f'<text y="{y:.0f}" font-weight="600">{figure}: {CASES[name].title}</text>')
        for label, value in sorted(values.items(), key=lambda item: item[1]):
            y += _ROW
            width, colour = value / max(values.values()) * _LONGEST, _OURS if "gateway" in label else _THEIRS
            parts += [
                f'<text x="{_LEFT - 8}" y="{y:.0f}" text-anchor="end">{label}</text>',
                f'<rect x="{_LEFT}" y="{y - 12:.0f}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y:.0f}">{value:.{int(value < 10)}f}</text>',
            ]
    style = f'font-family="sans-serif" font-size="13" fill="{_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y + 12:.0f}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])
