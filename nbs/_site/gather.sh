# Quarto runs this in _proc/, nbdev's copy of nbs/. It brings in what the notebooks link to outside nbs/.
set -e
test "$(basename "$PWD")" = _proc || { echo "Build the site with: make docs" >&2; exit 1; }
rm -rf reports
cp -R ../reports ../data .
rm -f reports/README.md reports/*/*.ipynb
{
    printf -- '---\ntitle: Reference runs\n---\n'
    sed -e 1d -e 's|](\.\./nbs/|](../|g' ../reports/README.md
} > reports/runs.md
