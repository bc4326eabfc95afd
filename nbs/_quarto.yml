project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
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
      - { section: Diagnosis, contents: diagnosis/*.ipynb }
      - { section: Skill exemplars, contents: skills/*.ipynb }
      - { section: Skill-Mix and emergence, contents: skillmix/*.ipynb }
      - { section: Instruct-SkillMix, contents: instruct/*.ipynb }
      - { section: AutoMeco and MIRA, contents: automeco/*.ipynb }
      - { section: Repeated sampling, contents: sampling/*.ipynb }
      - { section: Thoughtology, contents: thoughts/*.ipynb }
      - { section: Core, contents: core/*.ipynb }
      - { section: Models, contents: models/*.ipynb }
      - { section: Reports, contents: report/*.ipynb }
      - { section: Launching, contents: launch/*.ipynb }
