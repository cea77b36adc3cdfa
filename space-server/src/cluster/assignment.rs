//! Decides which server owns which space. Servers that see the same membership come to the same answer.

use space_store::Membership;
use std::collections::BTreeMap;

#[derive(Debug, Default, PartialEq)]
pub struct Moves {
    pub take: Vec<u32>,
    pub give: Option<u32>,
}

/// The spaces that the server `me` should take or give up. A space without an owner goes to the server with the fewest.
/// Once all have an owner, the server with the most gives one up if it has at least two more than another.
pub fn moves(me: &str, membership: &Membership, spaces: impl Iterator<Item = u32>) -> Moves {
    let staying = membership.members.iter().filter(|member| !member.leaving);
    let mut owned: BTreeMap<&str, Vec<u32>> = staying.map(|member| (&*member.id, Vec::new())).collect();
    let (mut orphans, mut moves) = (Vec::new(), Moves::default());
    for space in spaces {
        match membership.owner(space) {
            Some(owner) => owned.get_mut(&*owner.id).into_iter().for_each(|spaces| spaces.push(space)),
            None => orphans.push(space),
        }
    }
    for orphan in &orphans {
        let Some((heir, spaces)) = owned.iter_mut().min_by_key(|(_, spaces)| spaces.len()) else { break };
        spaces.push(*orphan);
        moves.take.extend((*heir == me).then_some(*orphan));
    }
    let fewest = owned.values().map(Vec::len).min().unwrap_or(0);
    let fullest = owned.iter().max_by_key(|(_, spaces)| spaces.len());
    let spare =
        fullest.filter(|(owner, spaces)| **owner == me && orphans.is_empty() && spaces.len() > fewest + 1);
    moves.give = spare.and_then(|(_, spaces)| spaces.last().copied());
    moves
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_store::Member;

    #[test]
    fn spaces_spread_evenly_and_then_stay() {
        for seed in 0..200 {
            let (mut random, mut membership) = (fastrand::Rng::with_seed(seed), Membership::default());
            for id in 0..random.u8(1..6) {
                membership.members.push(Member { id: id.to_string(), ..Member::default() });
            }
            let spaces = 1..random.u32(1..40);
            membership.owners = spaces
                .clone()
                .map(|space| (space, random.bool().then(|| random.u8(..7).to_string())))
                .collect();
            let mut round = || {
                let all: Vec<_> = membership
                    .members
                    .iter()
                    .map(|me| (me.id.clone(), moves(&me.id, &membership, spaces.clone())))
                    .collect();
                let taken: Vec<u32> = all.iter().flat_map(|(_, moves)| moves.take.clone()).collect();
                assert_eq!(
                    taken.len(),
                    spaces.clone().filter(|space| membership.owner(*space).is_none()).count()
                );
                for (me, Moves { take, give }) in &all {
                    membership.owners.extend(
                        take.iter()
                            .map(|space| (*space, Some(me.clone())))
                            .chain(give.map(|space| (space, None))),
                    );
                }
                all.iter().all(|(_, moves)| *moves == Moves::default())
            };
            assert!((0..100).any(|_| round()), "seed {seed}");
            let count =
                |me: &Member| spaces.clone().filter(|space| membership.owner(*space) == Some(me)).count();
            let counts: Vec<_> = membership.members.iter().map(count).collect();
            assert!(
                counts.iter().all(|one| counts.iter().all(|other| *one <= other + 1)),
                "seed {seed}: {counts:?}"
            );
        }
    }
}
