//! Asks the database where the replicas go, and which of them foreign keys tie.

use std::collections::HashMap;

use itertools::Itertools;

use crate::model::{Error, Result};
use crate::sink::database::pool::{Database, IfMissing};
use crate::sink::database::replica::{Target, TargetName};

pub(super) struct Survey {
    /// By the id that each name came with.
    pub targets: Vec<(usize, Result<Target>)>,
    pub ties: Vec<(Target, Target)>,
}

pub(super) async fn survey(
    database: &Database,
    names: Vec<(usize, Result<TargetName>)>,
    needs_ties: bool,
) -> Result<Survey> {
    let mut survey = Survey { targets: Vec::new(), ties: Vec::new() };
    if !needs_ties && names.iter().all(|(_, name)| name.is_err()) {
        survey
            .targets
            .extend(names.into_iter().filter_map(|(id, name)| Some((id, Err(name.err()?)))));
        return Ok(survey);
    }
    let mut connection = database.connect(IfMissing::Create).await?;
    for (id, name) in names {
        let target = match name {
            Ok(name) => connection.resolve(&name).await,
            Err(error) => Err(error),
        };
        match target {
            Ok(_) | Err(Error::InvalidRequest(_)) => survey.targets.push((id, target)),
            Err(error) => return Err(error),
        }
    }
    if needs_ties {
        let keys = connection.foreign_keys().await?;
        survey.ties = keys.into_iter().map(|key| (key.child, key.parent)).collect();
    }
    connection.give_back();
    Ok(survey)
}

/// Sorts `ids` into the sets that `ties` connect, each in order.
pub(super) fn groups(ids: impl Iterator<Item = usize>, ties: &[(usize, usize)]) -> Vec<Vec<usize>> {
    let mut leaders = HashMap::new();
    let leader = |leaders: &HashMap<usize, usize>, id| {
        std::iter::successors(Some(id), |id| leaders.get(id).copied()).last().unwrap_or(id)
    };
    for (one, other) in ties {
        let (one, other) = (leader(&leaders, *one), leader(&leaders, *other));
        if one != other {
            leaders.insert(one.max(other), one.min(other));
        }
    }
    ids.into_group_map_by(|id| leader(&leaders, *id)).into_values().sorted().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn ties_connect_through_others() {
        let groups = super::groups(0..6, &[(4, 2), (3, 3), (0, 4), (2, 0), (5, 1)]);
        assert_eq!(groups, [vec![0, 2, 4], vec![1, 5], vec![3]]);
    }
}
