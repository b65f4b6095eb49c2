//! Checks a diff's bounds and options against its two sides.

use std::hash::BuildHasher;
use std::sync::Arc;

use datafusion::catalog::Session;
use foldhash::quality::FixedState;
use iceberg::spec::{NestedFieldRef, Schema};

use super::columns::common_columns;
use crate::catalog::TableSource;
use crate::model::{
    Bound, ChangesOptions, Deletes, Error, Output, Pairing, Policy, Result, Shape, Side, Sides,
};
use crate::request::{BoundFeed, Bounds, snapshot_at};
use crate::sql::provider::origin::Origin;
use crate::sql::provider::view_scan::state_of;
use crate::table::LoadedTable;
use crate::view::{Types, View};

/// What a diff is given to compare.
pub(crate) enum Operand {
    Table {
        source: TableSource,
        table: Box<LoadedTable>,
        policy: Option<Arc<Policy>>,
        origin: Box<Origin>,
    },
    View(TableSource),
}

/// One side, as the events of a step from no rows. Events take columns of any name.
pub(super) struct Compared {
    pub feed: Arc<BoundFeed>,
    pub origin: Origin,
}

/// The sides of a diff. The first has the rows that are deleted.
pub(crate) struct Comparison(pub(super) Sides<Compared>);

impl Comparison {
    /// The sides of `feed`, if it is a diff.
    pub fn behind(feed: &BoundFeed) -> Option<&Self> {
        feed.source.view_definition()
    }

    /// As [`Self::bind`], for sources that an engine chose itself.
    pub async fn of_sources(
        session: &dyn Session,
        a: TableSource,
        b: TableSource,
        bounds: Bounds,
        options: ChangesOptions,
    ) -> Result<BoundFeed> {
        let (a, b) = (Operand::of(a, session).await?, Operand::of(b, session).await?);
        Self::bind(session, a, b, bounds, options).await
    }

    /// The feed that turns `a` at `from` into `b` at `to`. It reads no manifest.
    pub async fn bind(
        session: &dyn Session,
        a: Operand,
        b: Operand,
        bounds: Bounds,
        mut options: ChangesOptions,
    ) -> Result<BoundFeed> {
        if options.deletes == Deletes::Keys {
            let error = Error::invalid("a diff's deletes are whole rows; drop `deletes`");
            return Err(error.in_table("diff"));
        }
        let sides = Sides {
            deletes: a.bind(session, ("from", &bounds.from), &options).await?,
            inserts: b.bind(session, ("to", &bounds.to), &options).await?,
        };
        options.key = options.key.or_else(|| own_key(&sides.inserts).or(own_key(&sides.deletes)));
        options.net = true;
        let feeds = Sides::from_fn(|side| sides[side].feed.clone());
        let name =
            format!("diff({}, {})", feeds.deletes.source.name(), feeds.inserts.source.name());
        let columns = output_of(&feeds, &options).map_err(|error| error.in_table(&name))?;

        let version = FixedState::default().hash_one((&feeds.deletes.name, &feeds.inserts.name));
        let source = TableSource::of_view(Arc::new(Self(sides))).with_name(name);
        let version = format!("{version:016x}");
        Ok(BoundFeed::of_view(session, (source, &version), bounds, options, columns))
    }
}

impl Operand {
    async fn of(source: TableSource, session: &dyn Session) -> Result<Self> {
        if source.is_view() {
            return Ok(Self::View(source));
        }
        let table = Box::new(source.load(session).await?);
        Ok(Self::Table { source, table, policy: None, origin: Box::default() })
    }

    /// `name` is that of the argument which gave `bound`.
    async fn bind(
        self,
        session: &dyn Session,
        (name, bound): (&str, &Bound),
        asked: &ChangesOptions,
    ) -> Result<Compared> {
        let may_pair = asked.key.is_some() || asked.updates.unwrap_or(asked.shape == Shape::Events);
        let options = ChangesOptions {
            updates: (!may_pair).then_some(false),
            shape: Shape::Events,
            net: true,
            ..asked.clone()
        };
        let (feed, origin) = match self {
            Self::Table { source, table, policy, origin } => {
                snapshot_at(&table, (name, bound), asked.steps).await?;
                let (bounds, options) = (up_to(bound), ChangesOptions { policy, ..options });
                (BoundFeed::bind(session, source, &table, bounds, options, None).await?, *origin)
            }
            Self::View(source) => {
                let view =
                    View::open(&source, &options, Types::OfQuery, &state_of(session)?).await?;
                for (table, bound) in view.tables.iter().zip(view.each_table(bound, name)?) {
                    snapshot_at(&table.loaded, (name, &bound), asked.steps).await?;
                }
                (view.feed(up_to(bound))?, Origin::default())
            }
        };
        Ok(Compared { feed: Arc::new(feed), origin })
    }
}

pub(super) fn up_to(bound: &Bound) -> Bounds {
    Bounds { from: Bound::Open, to: bound.clone(), may_rewind: false }
}

/// A table's identifier fields, or the key of a view's query. Row ids mean nothing in another table.
fn own_key(side: &Compared) -> Option<Vec<String>> {
    let output = &side.feed.output;
    let Pairing::Key(ids) = &output.pairing else { return None };
    Some(ids.iter().map(|id| output.name_of(*id)).collect())
}

pub(super) fn columns_of(feeds: &Sides<Arc<BoundFeed>>) -> Result<Vec<NestedFieldRef>> {
    let described = |side: Side| match (&feeds[side].bounds.to, feeds[side].source.name()) {
        (Bound::Open, name) => name.to_owned(),
        (bound, name) => format!("{name} at {bound}"),
    };
    let names = Sides::from_fn(described);
    let columns = Sides::from_fn(|side| &feeds[side].output.columns[..]);
    common_columns(Sides::from_fn(|side| names[side].as_str()), columns)
}

fn output_of(
    feeds: &Sides<Arc<BoundFeed>>,
    options: &ChangesOptions,
) -> Result<(Arc<Schema>, Output)> {
    let schema = Schema::builder().with_fields(columns_of(feeds)?).build();
    let schema = schema.map_err(|error| Error::invalid(error.message().to_owned()))?;
    let output =
        Output::bind(&ChangesOptions { columns: None, ..options.clone() }, &schema, false)?;
    if let Some(name) = output.taken_label() {
        return Err(Error::invalid(format!(
            "the column `{name}` has the name of a change column; \
             leave it out with `columns`, or ask for events"
        )));
    }
    Ok((Arc::new(schema), output))
}
