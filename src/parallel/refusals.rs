//! The options of GNU parallel that we lack, and what to do instead.

use crate::failure::{Exit, Failure};

/// Names of options, and our way of doing the same.
const REFUSED: &[(&str, &str)] = &[
    (
        "S sshlogin sshloginfile slf ssh ssh-delay M controlmaster filter-hosts hostgroups hgrp",
        "start takers with `space deploy`, and use --remote",
    ),
    (
        "transfer transferfile tf return trc cleanup basefile bf rsync-opts",
        "--remote needs no copies; without a shared folder, `space run --input FILE` stages files in and out",
    ),
    ("onall nonall", "`space run --site NAME` runs a job on one taker"),
    ("env record-env session", "jobs get all exported variables and functions, also with --remote"),
    ("workdir wd", "start the command with `cd DIR &&`"),
    ("tmpdir tempdir", "set the variable TMPDIR"),
    ("nice", "run `nice space parallel`"),
    ("retry-failed", "repeat the command with --resume-failed"),
    ("sql sql-master sql-worker sql-and-worker", "`space submit` queues jobs, and `space jobs` lists them"),
    (
        "semaphore semaphore-name semaphore-timeout id st fg bg wait",
        "`space submit` queues a job, and `space wait` waits",
    ),
    (
        "plus rpl parens extensionreplace er basenamereplace bnr dirnamereplace dnr basenameextensionreplace bner \
         seqreplace slotreplace",
        "use {} {.} {/} {//} {/.} {#} and {%}, or the shell's own expansions, as in 'v={}; echo ${v%%.*}'",
    ),
    ("i replace", "use -I TEXT"),
    ("L l max-lines", "use -n or -N"),
    ("xargs s max-chars x exit", "use -m, -X or -n"),
    ("tagstring ctag ctagstring", "use --tag"),
    ("v t verbose", "--dry-run prints the commands, and --joblog records them"),
    ("files output-as-files", "use --results DIR"),
    ("csv", "use --colsep, or `space run --table FILE` for quoted fields"),
    ("r no-run-if-empty", "drop empty lines first, with `grep .`"),
    ("shuf", "pass the values through `shuf`"),
    ("skip-first-line", "use --header :"),
    ("filter trim E e eof", "prepare the values first, with `grep`, `sed` or `awk`"),
    ("cat fifo", "use --pipe, and name /dev/stdin as the file"),
    ("round-robin", "use --pipepart with --block -1"),
    ("limit memsuspend noswap", "use --load or --memfree"),
    ("process-slot-var", "use {%} or $PARALLEL_JOBSLOT"),
    ("latest-line ll", "use --line-buffer"),
    (
        "J profile",
        "put options into the variable PARALLEL; `space --profile NAME parallel --remote` chooses a server",
    ),
    ("V version minversion", "`space --version` prints ours"),
    (
        "will-cite no-notice nn gnu plain group g silent no-keep-order",
        "leave it out, since that is the default",
    ),
    (
        "template tmpl arg-sep arg-file-sep bin shard group-by tee block-timeout bt regexp remove-rec-sep rrs color colour \
         color-failed cf compress compress-program decompress-program D debug embed p interactive o open-tty tty tmux \
         tmuxpane max-line-length-allowed show-limits number-of-cpus number-of-cores number-of-sockets \
         number-of-threads use-sockets-instead-of-threads use-cores-instead-of-threads use-cpus-instead-of-cores \
         shebang shebang-wrap hashbang shell-completion shell-quote term-seq total-jobs total citation bibtex bug",
        "`space parallel --help` lists what it has",
    ),
];

pub fn long_names() -> impl Iterator<Item = &'static str> {
    REFUSED.iter().flat_map(|(names, _)| names.split(' ')).filter(|name| name.len() > 1)
}

/// The error for an option that we lack, given without its leading dashes.
pub fn refuse(name: &str) -> Failure {
    let option = format!("{}{name}", if name.chars().count() == 1 { "-" } else { "--" });
    Exit::Usage.because(match REFUSED.iter().find(|(names, _)| names.split(' ').any(|known| known == name)) {
        Some((_, instead)) => format!("GNU parallel's {option} is not supported; {instead}"),
        None => format!("{option} is not an option; `space parallel --help` lists them"),
    })
}
