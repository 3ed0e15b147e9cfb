"""The page's style sheet."""

STYLE = """
:root {
  color-scheme: light dark;
  --paper: #fff; --panel: #f4f6f9; --text: #1b2330; --faint: #596577; --rule: #d9dee6;
  --ink: #2f6fd0; --caution: #b26a00; --c0: #b9c1cc;
  --c1: #2f6fd0; --c2: #d9730d; --c3: #14906c; --c4: #c2458f;
  --c5: #7a5ad1; --c6: #8a6d1f; --c7: #1d9dc0; --c8: #cc3d3d;
}
@media screen and (prefers-color-scheme: dark) {
  :root {
    --paper: #12161d; --panel: #1b212b; --text: #e6eaf0; --faint: #9ba7b8; --rule: #303948;
    --caution: #f0b04a; --c0: #465163;
    --c1: #6aa5ff; --c2: #f5a04c; --c3: #3fcfa2; --c4: #ee82bf;
    --c5: #ad93f5; --c6: #d4bb62; --c7: #5fd0ee; --c8: #f57878;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1040px; margin: 0 auto; padding: 28px 24px 48px; overflow-wrap: anywhere;
  background: var(--paper); color: var(--text); font: 15px/1.5 system-ui, sans-serif;
}
h1 { margin: 4px 0 12px; font-size: 26px; line-height: 1.25; }
h2 { margin: 36px 0 4px; font-size: 19px; }
h3 { margin: 16px 0 4px; font-size: 15px; }
ul { margin: 0; padding-left: 20px; }
p { margin: 4px 0 10px; }
.note, footer, dt, summary { color: var(--faint); font-size: 13.5px; }
summary { cursor: pointer; margin: 8px 0; }
footer { margin-top: 32px; }
.cautions { padding: 2px 0 2px 30px; margin-top: 16px; border-left: 3px solid var(--caution); }
.advice h2 { margin-top: 4px; }
.advice ol { margin: 4px 0; padding-left: 20px; }
code { display: block; margin: 2px 0 6px; color: var(--c1); font-size: 13.5px; }
.tiles { display: flex; flex-wrap: wrap; gap: 12px; margin: 18px 0; }
.tiles div { flex: 1 1 150px; padding: 10px 14px; border-radius: 8px; background: var(--panel); }
.tiles dd { margin: 0; }
.tiles b { display: block; font-size: 24px; line-height: 1.3; }
.beside { display: flex; flex-wrap: wrap; gap: 0 32px; align-items: flex-start; }
.beside > * { flex: 1 1 300px; min-width: 0; }
.beside > .map { flex: 0 1 auto; max-width: 100%; }
.charts > * { flex: 1 1 400px; max-width: 480px; }
.scroll { overflow: auto; max-height: 720px; }
.map .scroll { max-height: none; }
table { width: 100%; border-collapse: collapse; font-size: 14px; }
th, td {
  padding: 4px 10px; border-bottom: 1px solid var(--rule);
  text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums;
}
thead th { position: sticky; top: 0; z-index: 1; background: var(--paper); color: var(--faint); }
th { font-weight: 500; }
.name { min-width: 110px; max-width: 300px; text-align: left; white-space: normal; }
.faint { color: var(--faint); }
td.range { width: 24%; min-width: 140px; }
td.range svg { display: block; width: 100%; height: 16px; overflow: visible; }
svg { fill: currentColor; font-size: 12px; }
.charts svg { width: 100%; }
.rule { stroke: var(--rule); }
.axis { color: var(--faint); }
.stroke { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
.thin { stroke-width: 1; }
.matrix { display: grid; grid-template-columns: auto auto; width: max-content; }
.corner, .columns, .rows { background: var(--paper); }
.columns text, .rows text { dominant-baseline: central; }
details .corner { position: sticky; top: 0; left: 0; z-index: 1; }
details .columns { position: sticky; top: 0; }
details .rows { position: sticky; left: 0; }
.cell { fill: var(--ink); }
.strong { fill: #fff; }
image { image-rendering: pixelated; }
.legend span { margin-right: 14px; }
.legend i::before { content: "● "; font-style: normal; }
{% for number in range(9) %}
.c{{ number }} { color: var(--c{{ number }}); }
{% endfor %}
@media print {
  .scroll { overflow: visible; max-height: none; }
  tr, svg { break-inside: avoid; }
}
"""
