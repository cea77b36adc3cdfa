//! Implements `sacctmgr`, which only lists. Accounts and qualities of service are labels here, and any is accepted.

use super::columns::{AccountingField as Field, print_accounts};
use crate::failure::{Result, usage};
use crate::slurm::options::Syntax;
use crate::slurm::{CLUSTER, user_name};
use crate::terminal::Out;

const SYNTAX: Syntax = Syntax {
    usage: "sacctmgr [OPTIONS] list|show user|account|association|qos|cluster [format=FIELDS]",
    honoured: &["n:noheader p:parsable P:parsable2 h:help"],
    ignored: &["s:associations i:immediate r:readonly Q:quiet v:verbose"],
    refused: &[],
    has_command: false,
};

/// A row has a name, which is that of an account unless the list is of something else.
static FIELDS: [Field<String>; 9] = [
    Field("Account", 10, String::clone),
    Field("Name", 10, String::clone),
    Field("User", 10, |_| user_name()),
    Field("DefaultAccount", 10, |_| user_name()),
    Field("Cluster", 10, |_| CLUSTER.into()),
    Field("QOS", 20, |_| "normal".into()),
    Field("Partition", 10, |_| String::new()),
    Field("MaxWall", 11, |_| String::new()),
    Field("MaxJobs", 7, |_| String::new()),
];

pub fn sacctmgr(words: &[String], out: &mut Out) -> Result {
    let options = SYNTAX.read(words)?;
    let words: Vec<_> = options.operands.iter().map(|word| word.to_lowercase()).collect();
    let [verb, entity, rest @ ..] = &words[..] else {
        usage!("say what to list, as in `sacctmgr list user`")
    };
    if !["list", "show"].contains(&&**verb) {
        usage!(
            "sacctmgr {verb} is not supported by Jobspace; manage users with `space token` and `space quota`"
        );
    }
    // Snakemake refuses an account that is not listed.
    let named = ["SBATCH_ACCOUNT", "SLURM_ACCOUNT"].into_iter().filter_map(|name| std::env::var(name).ok());
    let mut accounts: Vec<_> = [user_name()].into_iter().chain(named).collect();
    accounts.dedup();
    let is = |name: &str| name.starts_with(entity.trim_end_matches('s'));
    let (rows, usual) = match () {
        () if is("user") || is("account") || is("association") => (accounts, "Cluster,Account,User,QOS"),
        () if is("qos") => (vec!["normal".into()], "Name"),
        () if is("cluster") => (vec![CLUSTER.into()], "Cluster"),
        () => usage!("sacctmgr {verb} {entity} is not supported by Jobspace"),
    };
    let format = rest.iter().find_map(|word| word.strip_prefix("format=")).unwrap_or(usual);
    print_accounts(&options, &format.split(',').collect::<Vec<_>>(), &FIELDS, &rows, out)
}
