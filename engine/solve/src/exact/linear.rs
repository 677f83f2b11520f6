//! Linear constraints over bounded variables. Every encoding is written once, in this form, and
//! given to Z3 or to HiGHS.

pub type Variable = usize;

#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// Every variable is at least 0.
    pub most: f64,
    pub whole: bool,
    pub cost: f64,
}

#[derive(Clone, Debug)]
pub struct Row {
    /// No variable appears twice.
    pub terms: Vec<(Variable, i32)>,
    /// The sum is at most `bound`, or exactly that.
    pub exact: bool,
    pub bound: i32,
}

/// A model grew past the size at which its solver keeps to time and memory.
#[derive(Clone, Copy, Debug)]
pub struct TooLarge;

#[derive(Debug)]
pub struct Model {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
    terms_left: usize,
}

impl Model {
    pub fn with_room_for(terms: usize) -> Self {
        Self { columns: Vec::new(), rows: Vec::new(), terms_left: terms }
    }

    pub fn variable(&mut self, column: Column) -> Variable {
        self.columns.push(column);
        self.columns.len() - 1
    }

    pub fn whole(&mut self, most: u32) -> Variable {
        self.variable(Column { most: most.into(), whole: true, cost: 0.0 })
    }

    pub fn flag(&mut self) -> Variable {
        self.whole(1)
    }

    pub fn real(&mut self, cost: f64) -> Variable {
        self.variable(Column { most: f64::INFINITY, whole: false, cost })
    }

    pub fn at_most(
        &mut self,
        terms: impl IntoIterator<Item = (Variable, i32)>,
        bound: i32,
    ) -> Result<(), TooLarge> {
        self.add(Row { terms: terms.into_iter().collect(), exact: false, bound })
    }

    pub fn exactly(
        &mut self,
        terms: impl IntoIterator<Item = (Variable, i32)>,
        bound: i32,
    ) -> Result<(), TooLarge> {
        self.add(Row { terms: terms.into_iter().collect(), exact: true, bound })
    }

    /// `smaller <= larger`. For flags, the first implies the second.
    pub fn ordered(&mut self, smaller: Variable, larger: Variable) -> Result<(), TooLarge> {
        self.at_most([(smaller, 1), (larger, -1)], 0)
    }

    fn add(&mut self, row: Row) -> Result<(), TooLarge> {
        self.terms_left = self.terms_left.checked_sub(row.terms.len()).ok_or(TooLarge)?;
        self.rows.push(row);
        Ok(())
    }
}

/// Each of these variables, with one factor.
pub fn times(factor: i32, variables: &[Variable]) -> impl Iterator<Item = (Variable, i32)> {
    variables.iter().map(move |&variable| (variable, factor))
}
