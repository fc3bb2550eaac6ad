//! The order of the rounds. Each pass gives every case a round, so a case's rounds lie minutes
//! apart, and when the time is up all cases have had about as many.

use std::time::Instant;

use crate::{
    Result,
    case::{Case, Medium, Party},
    cliffs::Sweep,
    cores, output,
    rounds::{Contest, Hangs},
    stage::Stage,
    tables::Table,
};

#[derive(Default)]
pub struct Schedule {
    /// Each with the rounds that it gets in a pass.
    contests: Vec<(Contest, usize)>,
    pub sweeps: Vec<Sweep>,
    hangs: Hangs,
}

/// Whether `filter` is one of `names`, and then `name`; or else whether each of its words, as in
/// `shm/tag_bw`, is a word of `name`.
fn selects(filter: &str, name: &str, names: &[String]) -> bool {
    match names.iter().find(|it| it.eq_ignore_ascii_case(filter)) {
        Some(exact) => exact == name,
        None => {
            filter.split('/').all(|word| name.split('/').any(|it| it.eq_ignore_ascii_case(word)))
        }
    }
}

fn sweep_name(medium: Medium) -> String {
    format!("{}/cliffs", medium.name())
}

impl Schedule {
    /// For the cases of `tables` that any of `filters` selects. The error is a filter that selects
    /// none.
    pub fn new<'a>(
        tables: &[(Table, Vec<Party>)],
        filters: &'a [String],
        length: f64,
    ) -> Result<Self, &'a str> {
        let has_cliffs = tables.iter().any(|(table, _)| *table == Table::Cliffs);
        let swept = Medium::TIMED.into_iter().filter(|_| has_cliffs);
        let cases =
            tables.iter().flat_map(|(table, _)| table.rows()).map(|row| row.case.to_string());
        let names: Vec<_> = cases.chain(swept.clone().map(sweep_name)).collect();
        let is_idle = |filter: &&String| !names.iter().any(|name| selects(filter, name, &names));
        if let Some(filter) = filters.iter().find(is_idle) {
            return Err(filter);
        }
        let wanted = |name: String| {
            filters.is_empty() || filters.iter().any(|it| selects(it, &name, &names))
        };
        let sweeps = swept.filter(|&it| wanted(sweep_name(it)));
        let sweeps = sweeps.map(|medium| Sweep { medium, rounds: Vec::new() }).collect();
        let mut contests = Vec::<(Contest, usize)>::new();
        for (table, parties) in tables {
            for row in table.rows().into_iter().filter(|row| wanted(row.case.to_string())) {
                let at =
                    contests.iter().position(|it| it.0.case == row.case).unwrap_or_else(|| {
                        let per_pass =
                            if matches!(table, Table::Targets | Table::Apps) { 2 } else { 1 };
                        contests.push((Contest::new(row.case), per_pass));
                        contests.len() - 1
                    });
                parties.iter().for_each(|&party| contests[at].0.admit(party, length));
            }
        }
        Ok(Self { contests, sweeps, hangs: Hangs::new() })
    }

    pub fn contest(&self, case: &Case) -> Option<&Contest> {
        self.contests.iter().map(|it| &it.0).find(|contest| contest.case == *case)
    }

    /// Gives each case that has had fewer than `rounds` its share of a pass, until `deadline`.
    /// Returns whether there was anything to do.
    pub fn play_pass(&mut self, stage: &Stage, rounds: usize, deadline: Instant) -> Result<bool> {
        let (mut has_played, has_time) = (false, || Instant::now() < deadline);
        for turn in 0..2 {
            for (contest, per_pass) in &mut self.contests {
                let most = rounds.min(contest.case.most_rounds());
                if turn < *per_pass && contest.rounds < most && has_time() {
                    let start = Instant::now();
                    contest.play_round(stage, &mut self.hangs)?;
                    let (round, seconds) = (contest.rounds, start.elapsed().as_secs_f64());
                    eprintln!("round {round}, {seconds:4.1} s: {}", output::summary(contest));
                    has_played = true;
                }
            }
        }
        for sweep in self.sweeps.iter_mut().filter(|it| it.rounds.len() < rounds && has_time()) {
            let _vigil = cores::settle(stage.cpus, &stage.line)?;
            sweep.play_round(stage);
            has_played = true;
        }
        Ok(has_played)
    }

    /// The cases in which rucx has failed.
    pub fn failures(&self) -> usize {
        let contests = self.contests.iter().filter_map(|it| it.0.failure(Party::Rucx));
        contests.chain(self.sweeps.iter().filter_map(Sweep::failure)).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_name_selects_one_case_and_words_select_all_that_have_them() {
        let tables =
            [Table::Tests, Table::Touched, Table::Cliffs].map(|it| (it, vec![Party::Rucx]));
        let count = |filter: &str| {
            let schedule = Schedule::new(&tables, &[filter.into()], 1.0).ok();
            schedule.map(|it| (it.contests.len(), it.sweeps.len()))
        };
        assert_eq!(count("shm/tag_bw/8"), Some((1, 0)));
        assert_eq!(count("tag_bw/8"), Some((6, 0)));
        assert_eq!(count("cliffs"), Some((0, 2)));
        assert_eq!(count("shm/tag_bw/9"), None);
    }
}
