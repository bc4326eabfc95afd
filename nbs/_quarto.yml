project:
  type: website
  output-dir: _docs
  pre-render: sh ../nbs/_site/gather.sh
  render: ["**/*.ipynb", reports/runs.md]
  resources: ["reports/**", "data/**"]

format:
  html:
    theme: [cosmo, styles.scss]
    grid: { sidebar-width: 260px, body-width: 1000px, margin-width: 180px }
    code-overflow: wrap
    toc: true
    tbl-colwidths: false
    html-math-method: mathml
    html-table-processing: none

website:
  title: metacog-nbs
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - { text: Tour, href: index.ipynb }
      - { section: Guide, contents: guide/*.ipynb }
      - { text: Reference runs, href: reports/runs.md }
      - { text: Index of claims, href: reports/index.html }
      - { section: Diagnosis, contents: diagnosis/*.ipynb }
      - { section: Skill exemplars, contents: skills/*.ipynb }
      - { section: Skill-Mix and emergence, contents: skillmix/*.ipynb }
      - { section: Instruct-SkillMix, contents: instruct/*.ipynb }
      - { section: AutoMeco and MIRA, contents: automeco/*.ipynb }
      - { section: Repeated sampling, contents: sampling/*.ipynb }
      - { section: Thoughtology, contents: thoughts/*.ipynb }
      - { section: Core, contents: core/*.ipynb }
      - { section: Models, contents: models/*.ipynb }
      - { section: Writing reports, contents: report/*.ipynb }
      - { section: Launching, contents: launch/*.ipynb }
