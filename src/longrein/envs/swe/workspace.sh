# bash -c SCRIPT VERB [ARGUMENT], in the workspace.
# Patches come from a git folder of our own, so nothing that the agent does to the repository's can hide its work.
set -eo pipefail
own=/tmp/.longrein-git
export HOME=$own XDG_CONFIG_HOME=$own GIT_CONFIG_NOSYSTEM=1 GIT_LITERAL_PATHSPECS=1
ours() { git --git-dir="$own" --work-tree=. "$@"; }

# The images of SWE-bench keep their own set-up as a commit on top of the base, or as uncommitted changes.
go_to() {
    local base
    base=$(git rev-parse --quiet --verify "$1^{commit}") || return 0
    [[ $(git rev-parse HEAD) == "$base" || $(git log -1 --format='%P %s') == "$base SWE-bench" ]] || git reset -q --hard "$base"
}

snapshot() {
    git init -q --bare "$own"
    mkdir -p "$own/info"
    ours config core.compression 0
    echo '* -text !eol !filter !ident !diff !working-tree-encoding' >"$own/info/attributes"
    { cat .git/info/exclude 2>/dev/null || :; printf '\n%s' __pycache__/ '*.pyc' .pytest_cache/; } >"$own/info/exclude"
    [[ ! -e .git ]] || git ls-files -z | ours update-index --add --remove -z --stdin
    ours add -A --ignore-errors || :
    ours update-ref refs/base "$(ours write-tree)"
}

forget_the_future() {
    git remote | while read -r name; do git remote remove "$name"; done
    { git for-each-ref --format='delete %(refname)'; git for-each-ref --format='delete %(refname)' --merged HEAD; } |
        sort | uniq -u | git update-ref --no-deref --stdin
    rm -rf .git/{logs,lost-found,worktrees,*_HEAD,objects/pack/*.keep,objects/info/commit-graph*}
    git repack -a -d -q --window=0
    rm -f .git/objects/info/alternates
    git prune --expire=now
}

case $0 in
open | open-for-agent)
    command -v git >/dev/null || { echo "the image has no git"; exit 1; }
    [[ -n $(ls -A) ]] || { echo "the image has nothing in $PWD (env.workspace)"; exit 1; }
    mkdir "$own"
    printf '[safe]\ndirectory = *\n[user]\nname = longrein\nemail = longrein@localhost\n' >"$own/.gitconfig"
    if [[ -e .git ]]; then go_to "$1"; else git init -q && git add -A && git commit -qm "The repository"; fi
    [[ $0 == open ]] || forget_the_future
    snapshot
    ;;
take)
    [[ $1 == text ]] || echo '* -diff' >>"$own/info/attributes"
    ours add -A --ignore-errors || :
    ours diff --cached --binary --no-renames --no-ext-diff --ignore-submodules refs/base >"$own/patch"
    ;;
stage) # the patch is on standard input
    ours apply --cached --whitespace=nowarn >&2
    ours diff --cached --name-only --no-renames -z refs/base
    ;;
apply) # all that was staged, but for the paths on standard input
    xargs -0 -r git --git-dir="$own" --work-tree=. reset -q refs/base --
    ours diff --cached --quiet refs/base || ours diff --cached --binary --no-renames refs/base | ours apply --whitespace=nowarn
    ;;
add-tests)
    cat >"$own/tests"
    ours apply --whitespace=nowarn "$own/tests" || patch --batch --forward --fuzz=5 -p1 -i "$own/tests"
    ;;
esac
