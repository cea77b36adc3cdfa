#!/bin/bash
# Uses Slurm's commands as people do, and prints what comes of it. The test runs it with the real Slurm and with ours,
# and compares the two. Job ids, node and partition names, and times are replaced by fixed words.
# shellcheck disable=SC2016
export FOO=from-env BAR='two words {} {#}' SPACE_GROUP=P21 BRACES=$'{task}\n\xff'
greet() { echo "hello $1"; }
export -f greet
umask 027

part() { echo "== $*"; }
run() { sbatch --quiet --wait --output=out "$@"; echo "exit $?"; cat out; }
submit() { sbatch --parsable "$@"; }
await() { until [ "$(squeue -h -t all -j "$1" -o %T | sort -u | xargs)" = "$2" ]; do sleep 0.2; done; }
accounted() { until [ "$(sacct -nXP -j "$1" -o State | cut -d' ' -f1 | sort -u | xargs)" = "$2" ]; do sleep 0.2; done; }
as() { sed -E "s/\\b$1(\\b|_)/$2\\1/g; s/ +/ /g"; }

part directives, arguments and variables
cat >job.sh <<'SCRIPT'
#!/bin/bash -e
# A comment
#SBATCH --job-name="a name" -c 2   # and another
#SBATCH --mem=200 --time=1:30

##SBATCH --mem=1T
#SBATCH --comment=x --mail-type=END
echo "$# $*" "$FOO|$BAR|$SPACE_GROUP" "$(printf %s "$BRACES" | od -An -tx1)" "$(umask)" "$ENVIRONMENT" '{} {#} {task}'
#SBATCH --nodes=7
greet you
[ "$PWD" = "$SLURM_SUBMIT_DIR" ] && [ "$SLURM_JOB_ID" = "$SLURM_JOBID" ] && [ "$SLURMD_NODENAME" = "$SLURM_JOB_NODELIST" ]
env | grep -E '^SLURM_(JOB_NAME|CPUS|MEM|NTASKS|NPROCS|TASKS_PER|NNODES|JOB_NUM|JOB_CPUS|PROCID|LOCALID|NODEID|JOB_USER|JOB_UID|ARRAY|RESTART)' | sort
echo error >&2
false
echo not reached
SCRIPT
run job.sh one 'two three' --wait
SBATCH_JOB_NAME=by-variable run --cpus-per-t=1 -n2 job.sh
run -Jgiven --mem-per-cpu=1G --ntasks-per-node=2 --wrap 'env | grep -E "^SLURM_(JOB_NAME|MEM|NTASKS|TASKS_PER|CPUS)" | sort'
run <<<$'#!/bin/sh\necho from standard input; cat; exit 7'
mkdir sub
echo input >sub/in
sbatch -Q -W -D sub -i in -o here --wrap 'basename "$PWD"; cat'
cat sub/here

part exported variables
for list in ALL,FOO=set "ALL,FOO='a,b'" BAR,FOO=only NONE; do run --export="$list" --wrap 'echo "$FOO|$BAR|$SLURM_EXPORT_ENV"'; done

part files
id=$(submit -W -J x -o '%x-%j-%u-%%-%s-%t.log' -e 'e-%J' --wrap 'echo out; echo err >&2')
tail x-* e-* | as "$id" ID
id=$(submit -W --wrap 'echo usual')
cat "slurm-$id.out"
run --open-mode=append --wrap 'echo added'

part arrays
id=$(submit -W --array=1-5:2,8%2 --wrap 'env | grep -E "^SLURM_ARRAY_TASK_(ID|MIN|MAX|COUNT)" | sort | xargs; echo $SLURM_JOB_ID >>ids; exit $((SLURM_ARRAY_TASK_ID % 4))')
echo "exit $? with $(sort -u ids | wc -l) ids, and the array's among them: $(grep -cx "$id" ids)"
tail "slurm-${id}_"* | as "$id" ID
accounted "$id" 'COMPLETED FAILED'
sacct -nP -j "$id" -o JobID,State,ExitCode | sort | as "$id" ID
sacct -nXP -j "${id}_3" -o JobID,ExitCode | as "$id" ID
sacct -nXP -j "$(grep -vx "$id" ids | head -n1)" -o JobIDRaw | grep -cxFf ids
id=$(submit --array=0-3,7%1 -o growing%2a --wrap 'echo begun; sleep 600')
until [ -s growing00 ] && [ "$(squeue -h -j "$id" -t R -o %K)" = 0 ]; do sleep 0.2; done
squeue -j "$id" -o '%i %t %K %F %.5j|%8u|%D %C' | as "$id" ID
scancel "${id}_[2-3]"
squeue -h -r -j "$id" -o '%i %T' | as "$id" ID
scancel "$id"
await "$id" CANCELLED
accounted "${id}_0" CANCELLED
sacct -nX -j "${id}_0" -o State,ExitCode
sacct -nX -j "${id}_0" -o State%-20,User%3
sed -E 's/^slurmstepd[^:]*:/slurmstepd:/; s/JOB .* CANCELLED AT [^ ]*/JOB CANCELLED/' growing00

part holding and dependencies
first=$(submit --hold -J first -t 1-2 --mem=1536 --wrap 'exit 3')
after() { submit -J "$1" --kill-on-invalid-dep=yes --dependency="$1:$2" -o /dev/null --wrap "echo $1 >>ran"; }
ok=$(after afterok "$first") notok=$(after afternotok "$first") any=$(after afterany "$first")
until [ "$(squeue -h -j "$ok,$notok,$any" -o %r | sort -u)" = Dependency ]; do sleep 0.2; done
squeue -j "$first,$ok" -o '%.10j %.2t %.10M %.6D %R %l %L'
squeue -h -n first -O name:8,state:.10,minmemory:.7
squeue -j "$first" | head -n1
scontrol release "$first"
await "$ok,$notok,$any" 'CANCELLED COMPLETED'
sort ran
scontrol show job "$first" | grep -oE '\b(JobName|JobState|Reason|Requeue|Restarts|ExitCode|TimeLimit|NumNodes|NumCPUs|MinMemoryNode|Command|StdIn)=[^ ]*'
accounted "$first" FAILED
until [ "$(sacct -nXP -j "$first" -o JobName)" = first ]; do sleep 0.2; done
sacct -j "$first" -o JobName,State,ExitCode,AllocCPUS,Timelimit,ReqMem,NNodes,User
sacct -bp -j "$first" | as "$first" ID
sacct -j "$first" | head -n2
squeue -h -j "$first"
echo "exit $?"
held=$(submit --hold --wrap true)
notok=$(after afternotok "$held")
scancel "$held"
await "$notok" COMPLETED
for turn in 1 2 3; do id=$(submit -J alone -d singleton -o /dev/null --wrap "echo begin $turn >>turns; sleep 0.3; echo end >>turns"); done
await "$id" COMPLETED
cat turns
id=$(submit -a 1-2 -o /dev/null --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))')
id=$(submit -a 1-2 -o 'corr%a' --kill-on-invalid-dep=yes -d "aftercorr:$id" --wrap true)
await "${id}_1" COMPLETED
ls corr*

part signals and requeuing
id=$(submit -W -o /dev/null --wrap 'kill -9 $$')
echo "exit $?"
accounted "$id" FAILED
sacct -nP -j "$id" -o State,ExitCode
sbatch -Q -W -o script -t 1 --signal=B:USR1@59 --wrap 'trap "echo warned; exit 4" USR1; while :; do sleep 0.2; done' &
sbatch -Q -W -o step -t 1 --signal=USR2@59 --wrap 'srun sh -c "trap \"echo step warned; exit 0\" USR2; while :; do sleep 0.2; done" 2>/dev/null; echo script goes on' &
wait
cat script step
run --no-requeue --wrap 'scontrol requeue $SLURM_JOB_ID 2>/dev/null; echo "exit $?"'

part cancelling
first=$(sbatch --parsable -o trapping --wrap 'trap "sleep 2; echo saved >state; exit" TERM; echo up; sleep 600 & wait')
second=$(sbatch --parsable -d "afterany:$first" -o following --wrap 'cat state; echo over')
until grep -qs up trapping; do sleep 0.1; done
scancel "$first"
run -d "afterany:$second" --wrap 'cat following'

part steps
cat >steps.sh <<'SCRIPT'
#!/bin/bash
#SBATCH -n 2
srun -l sh -c 'echo $SLURM_PROCID of $SLURM_NTASKS in step $SLURM_STEP_ID' | sort
echo in | srun cat
srun -n1 -c2 printenv SLURM_CPUS_PER_TASK
srun sh -c 'exit $((SLURM_PROCID + 4))' 2>/dev/null; echo "exit $?"
srun -n1 sh -c 'kill -9 $$' 2>/dev/null; echo "exit $?"
srun missing 2>/dev/null; echo "exit $?"
srun -n3 true 2>&1 | sed 's/job [0-9]*/job/'
srun -o 'task%t' printenv SLURM_PROCID; cat task0 task1
for step in 1 2 3 4; do srun -Q --exact -n1 -c1 --mem-per-cpu=50 sh -c 'echo 1 >>busy; sleep 0.5; echo -1 >>busy' 2>/dev/null & done
wait
awk '{ now += $1; most = now > most ? now : most } END { print NR, "with at most", most }' busy
while :; do echo watching >>monitor; sleep 0.1; done &
SCRIPT
run steps.sh | grep -v '^slurmstepd'
run --wrap 'echo one; srun echo two; srun sh -c "echo three >/dev/stderr"; for row in 1 2; do srun sh -c "echo $row >/dev/stdout"; done >rows; cat rows'
seq 2 | srun -Q -n1 sh -c 'sleep 1; cat /dev/stdin; echo 3 >/dev/stdout'
echo piped | srun -Q -n1 sh -c 'cat; echo "$SLURM_JOB_NAME"; exit 6' 2>/dev/null
echo "exit $?"

part refusals
for words in '-p none --wrap true' '-t x --wrap true' missing.sh '--wrap true job.sh' '--array=3-1 --wrap true' '-C none --wrap true'; do
    # shellcheck disable=SC2086
    sbatch $words 2>/dev/null && echo "accepted $words"
done
sbatch <<<'echo no first line' 2>&1
printf '#!/bin/sh\r\ntrue\r\n' | sbatch 2>&1
sbatch </dev/null 2>&1
scancel 2>&1
scancel -u root '' 2>/dev/null || echo "an empty id is refused"
sbatch --test-only -c 999 --wrap true 2>/dev/null || echo "no node is that large"
squeue -j 9999999 2>&1 | grep -o 'Invalid job id specified'
scontrol show job 9999999 2>/dev/null || sacct -n -j 9999999
scontrol show hostnames 'n[08-10],login'
sinfo | head -n1 | xargs
