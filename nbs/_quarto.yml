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
      - { section: Diagnosis, contents: diagnosis }
      - { section: Confidence, contents: confidence }
      - { section: Skill exemplars, contents: skills }
      - { section: Skill-Mix and emergence, contents: skillmix }
      - { section: Instruct-SkillMix, contents: instruct }
      - { section: AutoMeco and MIRA, contents: automeco }
      - { section: Repeated sampling, contents: sampling }
      - { section: Thoughtology, contents: thoughts }
      - { section: The command, contents: cli }
      - { section: Evidence, contents: evidence }
      - { section: The benchmark, contents: bench }
      - { section: Launching, contents: launch }
      - { section: Stages, contents: stage }
      - { section: Models, contents: models }
      - { section: Writing reports, contents: report }
      - { section: Data, contents: data }
      - { section: The store, contents: store }
      - { section: Answers, contents: answers }
      - { section: Statistics, contents: stats }
      - { section: Core, contents: core }
