"""The page's Jinja templates: its frame, its sections in their order, and its style sheet.

They are Python strings, because Flower's app bundle carries no other kind of file.
"""

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fedsight: {{ opening.headline }}</title>
<style>{% include 'style' %}</style>
<header>{% include 'opening' %}</header>
<main>
{% for name in sections %}
<section id="{{ name }}">{% include name %}</section>
{% endfor %}
</main>
<footer>
<details><summary>Settings</summary><table>
  {% for key, value in run.settings.items() if value is not none and key != 'out' %}
  <tr><th class="name">{{ key }}<td class="name">{{ value|setting }}
  {% endfor %}
</table></details>
Run with fedsight {{ result.fedsight_version }}.
</footer>
</html>
"""

OPENING = """
<p class="note">{{ method }} ·
  {% if result.sites %}{{ result.sites_in_model|length|counted('site') }} ·{% endif %}

  {{ result.classes|length|counted('class', 'classes') }}
  {% if encoders %}· {{ encoders|setting }}{% endif %}</p>
<h1>{{ opening.headline }}</h1>
{% if opening.at_home %}<p>{{ opening.at_home }}</p>{% endif %}
{% if opening.answers %}
<div class="beside advice">
  <div><h2>Can I use it?</h2>
    {% for place, answer in opening.answers.items() %}
    <p><b>{{ place }}</b> {{ answer }}</p>
    {% endfor %}
  </div>
  <div><h2>What do I do next?</h2>
    <ol>{% for sentence, command in opening.steps %}
      <li>{{ sentence }}{% if command %}<code>{{ command }}</code>{% endif %}
    {% endfor %}</ol>
  </div>
</div>
{% endif %}
{% if cautions %}
<ul class="cautions">{% for caution in cautions %}<li>{{ caution.text }}{% endfor %}</ul>
{% endif %}
<dl class="tiles">
  {% set point = result.operating_point %}
  {% macro tile(title, share, note) %}
  <div><dt>{{ title }}<dd><b>{{ share|percent }}</b>{{ note }}</div>
  {% endmacro %}
  {% macro tiles(estimates) %}
  {% for title, estimate in estimates.items() if estimate %}
  {{ tile(title, estimate.value, estimate|interval) }}
  {% endfor %}
  {% endmacro %}
  {% set forecast, accuracy = run.leading_forecast, figures and figures.overall.accuracy %}
  {% if forecast %}{{ tile('Rough forecast', forecast.mean, 'at a new site') }}{% endif %}
  {{ tiles({
    'Sensitivity': point and point.estimate('sensitivity'),
    'Specificity': point and point.estimate('specificity'),
    'Accuracy': not forecast and accuracy,
  }) }}
  {% if run.baseline %}
  {{ tile('Commonest class', run.baseline.accuracy, 'if always answered') }}
  {% endif %}
  {% if result.validation_accuracy is not none and not result.made_by %}
  {{ tile('Validation', result.validation_accuracy, 'optimistic') }}
  {% endif %}
  {% if figures %}
  {{ tiles({
    'Test at training sites': forecast and accuracy,
    'Accuracy by group': figures.by_group and figures.by_group.accuracy,
    'Balanced accuracy': not point and figures.by_class and figures.by_class.balanced_accuracy,
    'Each site alone': figures.overall.alone,
    'Before adapting': result.adaptation and result.adaptation.before,
  }) }}
  {% endif %}
  {% if result.one_shot and not result.made_by %}
  <div><dt>Largest upload<dd><b>{{ result.bytes_per_site|size }}</b>sent once</div>
  {% endif %}
</dl>
<ul>{% for sentence in opening.findings %}<li>{{ sentence }}{% endfor %}</ul>
"""

THRESHOLD = """
{% from 'drawings' import curve_chart, scrolls %}
{% set point = result.operating_point %}
<h2>Finding “{{ point.positive }}” at a threshold</h2>
<p>{{ rule }}</p>
<p class="note">Sensitivity is the share of its images that the model finds, and specificity is the
  share of the others that it clears. A predictive value is the share of the positive or negative
  answers that are right, and holds only where the class is as common as here. AUROC is the chance
  that one of its images scores above one of the others.
  {% if point.validation and point.target %}
  The images that set the threshold meet its target by design.
  {% endif %}
  The 95% intervals resample groups. {{ scrolls(rates|length) }}</p>
{% if rates %}
<div class="scroll"><table class="rates">
  <thead><tr>
    <th class="name">Images<th>Positive<th>Others
    {% for title in RATES.values() %}<th>{{ title }}{% endfor %}
  </thead>
  {% for who, images, row in rates %}
  <tr><th class="name">{{ who }}<small>{{ images }}</small>
    <td>{{ row.positives|count }}<td>{{ row.negatives|count }}
    {% for rate in RATES %}
    {% set estimate, write = row.estimate(rate), decimal if rate == 'auroc' else percent %}
    <td>{{ write(row[rate]) }}
      {% if estimate %}
      <small>{{ write(estimate.low) }} to {{ write(estimate.high) }}</small>
      {% endif %}
    {% endfor %}
  {% endfor %}
</table></div>
{% endif %}
<div class="beside charts">
  {% for title, chart in curves.items() %}{{ curve_chart(title, chart) }}{% endfor %}
</div>
{% if curves %}
<p class="note">The curves show every threshold on the test images. The dashed line is guessing.
  {{ 'The dot is the threshold that the model uses.' if point.sensitivity is not none }}</p>
{% endif %}
"""

SITES = """
{% from 'drawings' import range_cell, scrolls %}
{% set alone = figures.overall.alone %}
{% set validation = figures.validation|items|rejectattr(0, 'in', figures.per_site)|list %}
<h2>{{ 'Alone against together' if alone else 'Accuracy by site' }}</h2>
<p class="note">Intervals are 95%.
  {% if figures.overall.groups < figures.overall.images %}
  They resample the test's {{ figures.overall.groups|counted('group') }}, not its images.
  {% else %}
  Each test image is taken as independent of the others.
  {% endif %}
  {% if figures.shared %}
  Sites score the same images, so each image counts once, with the mean of their answers.
  {% endif %}
  {% if validation %}
  A site without test images is shown with its validation images.
  {% endif %}
  {{ scrolls(figures.per_site|length + validation|length) }}
</p>
<div class="scroll"><table>
  <thead><tr>
    <th class="name">Site<th>Images<th>{{ 'Together' if alone else 'Accuracy' }}<th>Interval
    {% if alone %}
    <th class="legend"><i class="c1"></i>together <i class="c2"></i>alone
    <th>Alone<th>Gain in points
    {% else %}
    <th>0 to 100%
    {% endif %}
  </thead>
  {% for name, site in figures.per_site|items|list + validation %}
  <tr><th class="name">{{ name }}<td>{{ site.images|count }}
    <span class="faint">{{ 'test' if name in figures.per_site else 'validation' }}</span>
    <td>{{ site.accuracy.value|percent }}<td class="faint">{{ site.accuracy|interval }}
    {{ range_cell(site.accuracy, site.alone) }}
    {% if alone %}
    <td>{{ site.alone.value|percent }}<td>{{ site.gain.value|points }}
      <span class="faint">({{ site.gain.low|points }} to {{ site.gain.high|points }})</span>
    {% endif %}
  {% endfor %}
</table></div>
"""

MEMBERS = """
{% from 'drawings' import scrolls %}
<h2>Did joining help?</h2>
<p class="note">A site that took part has a model of its own, which starts from the federation's
  and fits its images. Here it is compared with the shared model, and with a head that the site fits
  alone to the pretrained encoder. All three are scored on images that the site kept back. The gain
  is the own model's over staying alone, and may be chance if its paired 95% interval holds zero.
  {{ 'Only the shared model has the threshold.' if run.has_threshold }}
  {{ scrolls(run.members|length) }}</p>
<div class="scroll"><table>
  <thead><tr>
    <th class="name">Site<th>Images<th>Alone<th>Shared model<th>Own model<th>Gain in points
  </thead>
  {% for name, site in run.members.items() %}
  <tr><th class="name">{{ name }}<td>{{ site.kept_back_images|count }}
    <span class="faint">{{ 'test' if site.test_images else 'validation' }}</span>
    <td>{{ site.alone_accuracy|percent }}<td>{{ site.shared_accuracy|percent }}
    <td>{{ site.own_accuracy|percent }}<td>{{ site.gain.value|points }}
      <span class="faint">({{ site.gain.low|points }} to {{ site.gain.high|points }})</span>
  {% endfor %}
</table></div>
"""

FORECAST = """
<h2>Forecast for a new site</h2>
<p class="note">Each training site was left out in turn, and scored a head that was fitted to the
  other sites alone. That is rough: it rests on
  {{ result.forecast.by_site|length|counted('site') }}, and the next may differ more than they do.
  {% if result.forecast.stand_in %}
  The run's own training was not repeated, so a closed-form head on the frozen encoder stands in.
  {% endif %}
  {% if result.forecast.dealt %}
  These sites were split from one pool of images, so they differ less than real sites do.
  {% endif %}
  Adapted to each site without its labels, the mean is {{ result.forecast.adapted_mean|percent }}
  in place of {{ result.forecast.mean|percent }}. Any difference may be chance.
  {{ 'These heads have no threshold.' if run.has_threshold }}</p>
<div class="scroll"><table>
  <thead><tr><th class="name">Site left out<th>Accuracy there</thead>
  {% for name, accuracy in result.forecast.by_site.items() %}
  <tr><th class="name">{{ name }}<td>{{ accuracy|percent }}
  {% endfor %}
</table></div>
"""

CLASSES = """
{% from 'drawings' import heat_map, range_cell, scrolls %}
<h2>Accuracy by class</h2>
{% if confusion %}
<p class="note">The classes that are most surely weak come first. Sensitivity is the accuracy on a
  class's own images, and balanced accuracy is its mean. Specificity is the share of other images
  that are not taken for the class.
  AUROC is the chance that one of its images scores above one of the others.
  {{ scrolls(result.classes|length) }}</p>
<div class="scroll"><table>
  <thead><tr>
    <th class="name">Class<th>Test images<th>Sensitivity<th>Interval<th>0 to 100%
    <th>Specificity<th>AUROC
  </thead>
  {% for name, class in run.classes_weakest_first %}
  <tr><th class="name">{{ name }}<td>{{ class.images|count }}
    {% if class.sensitivity %}
    <td>{{ class.sensitivity.value|percent }}<td class="faint">{{ class.sensitivity|interval }}
    {{ range_cell(class.sensitivity) }}
    {% else %}
    <td>–<td><td>
    {% endif %}
    <td>{{ class.specificity|percent }}<td>{{ class.auroc|decimal }}
  {% endfor %}
</table></div>
<h2>Confusion matrix</h2>
<p class="note">Rows are the true classes, and columns the model's answers. Stronger colour is a
  larger share of the row.{{ ' Counts are means over the sites.' if figures.shared }}</p>
{{ heat_map('Confusion matrix', confusion, count, ['True class', 'Taken for', 'Images']) }}
{% else %}
<p class="note">The sites sent no scores by class.</p>
{% endif %}
"""

CLASSES_BY_SITE = """
{% set sites = result.per_site|items|selectattr('1.by_class')|list %}
{% set rows = sites|map(attribute='1.by_class')|map('length')|sum %}
<h2>{{ "This site's" if result.copy_for else "Each site's" }} figures by class</h2>
<p class="note">These are the shared model's figures, on a site's own test images or else on its
  validation images.</p>
{% if rows > sizes.MOST_ROWS %}
<p>The {{ rows|count }} rows are too many for this page. They are in result.json.</p>
{% else %}
<details{{ ' open' if rows <= 22 }}><summary>{{ rows|counted('row') }}</summary>
<div class="scroll"><table>
  <thead><tr>
    <th class="name">Site<th class="name">Class<th>Images<th>Sensitivity<th>Interval
    <th>Specificity<th>AUROC
  </thead>
  {% for name, site in sites %}
  {% for class, row in site.by_class.items() %}
  <tr><th class="name">{{ name if loop.first }}<th class="name">{{ class }}
    <td>{{ row.images|count }} <span class="faint">{{ site.scored_on }}</span>
    <td>{{ row.sensitivity.value|percent }}<td class="faint">{{ row.sensitivity|interval }}
    <td>{{ row.specificity|percent }}<td>{{ row.auroc|decimal }}
  {% endfor %}
  {% endfor %}
</table></div>
</details>
{% endif %}
"""

ROUNDS = """
{% from 'drawings' import line_chart %}
<h2>Over the rounds</h2>
<p class="note">The run kept {{ result|kept_model }} (dashed line).
  {% if left_out %}Left out of some round: {{ left_out }}.{% endif %}
  {% if result.gaps %}
  A site's gap is how much higher its loss is under the shared model than under its own.
  Generalization Adjustment moves weight to the sites with the larger gaps. One run cannot show
  whether that helped. The command “fedsight benchmark” compares it with its base over seeds.
  {% endif %}
</p>
<div class="beside charts">
  {% for title, chart in charts.items() %}{{ line_chart(title, chart) }}{% endfor %}
</div>
<p class="legend">
  {% for name, colour in colours.items() %}
  <span><i class="c{{ colour }}"></i>{{ name }}</span>
  {% endfor %}
  {% if colours and colours|length < result.sites|length %}
  <span><i class="c0"></i>the sites between these in last weight</span>
  {% endif %}
</p>
"""

GEOMETRY = """
{% from 'drawings' import heat_map %}
<h2>Class geometry</h2>
<p class="note">How alike the classes look to the sites' encoders. Stronger colour is more alike,
  and the dendrogram joins the most alike first.</p>
{{ heat_map('Class geometry', geometry, similarity, ['Most alike', 'and', 'Similarity']) }}
"""

CONFIDENCE = """
<h2>Confidence</h2>
<p class="note">
  {% if not result.calibrated %}
  Confidences are not calibrated.
  {% elif result.adaptation %}
  Confidences were calibrated on these same answers, so the table is a little optimistic.
  {% elif not result.one_shot or result.operating_point %}
  Confidences were calibrated on the training sites' validation images.
  {% else %}
  Confidences were calibrated on the sites' training images, each scored as if it had been left
  out. That is optimistic where images are near copies of one another.
  {% endif %}
  {% if result.class_shares %}
  They assume these shares of the classes, and are too high for a class where it is rarer:
  {{ result.class_shares|shares }}. The answers do not favour the common classes, so the answer's
  confidence need not be the highest.
  {% endif %}
  On the test they fare as below: at best, the last two columns are equal.</p>
<div class="scroll"><table>
  <thead><tr><th class="name">Confidence<th>Test images<th>Mean confidence<th>Right</thead>
  {% for band in figures.confidence|reverse %}
  <tr><th class="name">{{ '%.0f%% to %.0f%%' % (100 * band.low, 100 * band.high) }}
    <td>{{ band.images|count }}<td>{{ band.confidence|percent }}<td>{{ band.accuracy|percent }}
  {% endfor %}
</table></div>
"""

UPLOADS = """
{% from 'drawings' import scrolls %}
{% set fedq = result.one_shot %}
<h2>{{ 'What this site sent' if result.copy_for else 'The sites, and what they sent' }}</h2>
<p class="note">
  {% if fedq %}
  Reliability is how well a site's class geometry correlates with the others', where they share
  enough classes to tell. Coverage is how well the anchors resemble its images. At best both are 1.
  {% endif %}
  Scores are the counts and sums from which this page is made.
  {{ scrolls(result.per_site|length) }}</p>
<div class="scroll"><table>
  <thead><tr>
    <th class="name">Site{% if fedq %}<th class="name">Encoder{% endif %}<th>Training images
    {% if fedq %}<th>Reliability<th>Coverage<th>Summary
    {% else %}
    {% if result.weights %}<th>Last weight{% endif %}{% if result.gaps %}<th>Last gap{% endif %}
    <th>Largest upload
    {% endif %}
    <th>Scores<th>In all
  </thead>
  {% for name, site in result.per_site.items() %}
  <tr><th class="name">{{ name }}
    {% if fedq %}<td class="name">{{ site.encoder|setting }}{% endif %}
    <td>{{ site.train_images|count }}
    {% if fedq %}
    <td>{{ site.reliability|decimal }}<td>{{ site.coverage|decimal }}
    {% else %}
    {% if result.weights %}<td>{{ result.weights.get(name, [none])[-1]|decimal }}{% endif %}
    {% if result.gaps %}<td>{{ result.gaps.get(name, [none])[-1]|decimal }}{% endif %}
    {% endif %}
    <td>{{ site.largest_upload_bytes|size }}<td>{{ site.score_bytes|size }}
    <td>{{ site.total_upload_bytes|size }}
  {% endfor %}
</table></div>
"""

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
.rates thead th { white-space: normal; overflow-wrap: normal; }
.rates small { display: block; color: var(--faint); }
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

BY_NAME = {
    "page": PAGE,
    "opening": OPENING,
    "threshold": THRESHOLD,
    "sites": SITES,
    "members": MEMBERS,
    "forecast": FORECAST,
    "classes": CLASSES,
    "classes_by_site": CLASSES_BY_SITE,
    "rounds": ROUNDS,
    "geometry": GEOMETRY,
    "confidence": CONFIDENCE,
    "uploads": UPLOADS,
    "style": STYLE,
}
