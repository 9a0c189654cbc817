"""The words around a place name that tell what it is. All are folded: lower case, no accents."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# "London Road"
STREET_SUFFIXES = _set("""
    street st road rd avenue ave av boulevard blvd drive dr lane ln way parkway pkwy highway hwy court
    ct place pl square sq terrace ter circle cir crescent cres close loop trail row mews walk alley
    plaza pike turnpike freeway expressway broadway quay parade esplanade embankment gardens strasse str
    platz allee weg gasse ring damm straat gatan gade caddesi sokak utca ro daero gil dori marg""")

# "Rue de Rome"
STREET_PREFIXES = _set("""
    rue via viale corso piazza piazzale calle carrer carrera avenida avinguda avda paseo passeig rua
    praca travessa ulica ul aleja plac chemin quai allee impasse cours chaussee jalan strada camino
    carretera""")
PARTICLES = _set("de du des del della di da do dos das la le les los el of")

DIRECTIONS = _set("n s e w ne nw se sw north south east west northeast northwest southeast southwest")

# "New Paris" is another town.
TOWN_PREFIXES = _set("new old port fort ft lake mount mt san santa saint little great upper lower nueva nova")

# "Tokyo Tower" is in Tokyo. "Boston Market" and "Paris Hilton" may be anywhere.
LANDMARKS = _set("""
    airport station hauptbahnhof tower opera hall university cathedral castle palace zoo museum gallery
    bridge centre center downtown harbour harbor library stadium hospital town city area eye aquarium
    strip beaches hotels restaurants""")
VENUES = LANDMARKS | _set("park building house hotel market garden theatre theater church school mall office")

UNITS = _set("apt apartment suite ste unit flat floor fl room rm")

# What can stand right before a place in a sentence.
PREPOSITIONS = _set("in at near about around to for from within inside outside into downtown central")
VERBS = _set("is wheres find locate visit visiting describe geocode show search up me of")

# A question's wording before the place.
OPENING = (
    PREPOSITIONS - {"central"}
    | VERBS
    | _set("""
    a address an and any anyone are be can could coordinates details detailed did directions do does
    exact exactly excuse fetch get give go going gps hello help here hey hi how i id ill im info
    information it its kindly know latitude let like location locations longitude look looking lookup
    map may more much my navigate need ok okay on pin pinpoint please pls plz position precise precisely
    quick question reach see so some something sorry take tell thank thanks that the there this try
    trying us want wanna we what whats where whereabouts which will wondering would you your located
    situated""")
)

# And after it.
CLOSING = _set("""
    a again asap at be exactly for found from here is it located map may me might now on please pls plz
    precisely right situated thank thanks thx the today tomorrow tonight you""")

# Words that show that a name has ended, as in "Paris last week".
FOLLOWERS = (
    CLOSING
    | PREPOSITIONS - {"central"}
    | _set("""
    address and are as can could should will would because before after but by coordinates details
    during i if info information last like location next or population so that this time was weather
    when where which with yesterday""")
)

NOT_A_TOWN = STREET_SUFFIXES | STREET_PREFIXES | VENUES | OPENING | CLOSING

# Names of cities that are more often something else: a word or a first name. The words are those that the
# gazetteer shares with the small English list of SCOWL (© Kevin Atkinson, wordlist.aspell.net).
ORDINARY_WORDS = _set("""
    acre ada ado adrian aim airport ale ales alga ali alice allen alley alliance alma along alter altos
    amen amos ampere anew angers angle ann anna annex antelope anthem apex arching archway arnold at ate
    auburn bad bade badger bag bake bale ban banged bani banjo bank banning bar bard barking barn
    barrage barry baste bat bath baud bay bear begun bell bend bender best bid big bode bolder bone boo
    boom boon bore born borne bossier bountiful bow bra brake bras bray brick broach brusque bryan bury
    bush bust but butte butterfly buy cage caller can canal canes canning care cars carson cary cassino
    cat centennial center central chair champs chi chile chin chinking clay clot cobra cocoa coin colon
    coma combs come commonwealth conception concord cone confederation consolation converse coo cordon
    cove crystal cypress dab dam dame dandy daphne date david davis dawn deal defiance deli delis delta
    dig dining dire do dole dome donna doreen dosing douglas dour downtown drama drug dual due duncan
    eagle elizabeth elk eloise emporia enterprise era eras erode eureka evans evens ever evergreen fate
    federal felling fez fiche fleet flint flora flushing fora fords fore forest fountain fowling from
    gale gap garland garrison gary gay gel genes gent george gilbert gill god goes gold golden gondola
    gore graham grants grapevine grass grays green grenade grins grove groves gums hag hail hale hall
    hang harrow harvey hays helena hem hickory highland highlands hillside hims hire hit ho holiday
    homestead hook horde horn hove howard hub hue hull human humble hums hunter hurricane imperial
    independence irving jam jingling junction katy keen keystone kilo kim kin kyle lacrosse lag lampoon
    lancing lander lara laurel lawrence leek leer lend lens leslie lessen liberal liberty lice lids lime
    linda linen lion lob log lone lop lot luck lupin magenta male man manage manger mango manly manning
    marathon march marina marion marks marshal martin mary mascara mascot mason media medias mentor
    mercedes meres meridian meshed metro midstream midway mien mile mine mire mission mite mobile mole
    monster more moron mosquito moss most much murphy murray mush mustang nails name nancy nape nelson
    never newton nice nigel nit no noisy nor normal norman north obama ode of off officer ogre okay one
    opera opportunity oral orange orchards outer overland ox pa pace pal pan panda pandas panorama pap
    papa papas papaya paradise paramount pare parker parole pastas pearl peer pen perry pert pest pet
    pets pi pin piranhas plantation plaque plaza plum plunge plunges police polo pop port possession
    pout proclamation prosper puma pun punch put ram ramona rapid reading republic reservoir rest
    retreat revel revere rich riding rim rise risen rivet robe roman ron roses rot rouge rouse roy rugby
    rung ruse rye saga sake saki salamis sale salon salt same sandy sari saris savage save say seaside
    sedan seen sera set shaping she shelby shields shone shortens shot shut side sidney simmering sin
    since sine sing sire siren skit so soda sole soli solo son soul sour sparks spike spire spires split
    spoken spring springs stains sterling stoke stow stuart sue sues sulphur summit sunning sunrise
    sunset superior surprise swords tabu taker tale tall tame tan tango tank tape tars tartar taylor
    tell tempi temple tender teresa termini terrace than thorn tilt time ting tire to tome tone tongue
    tooting torn torrent tour tours tracy trap troy tub tuba tubas tunas tune tuner tunes turn tyler
    union university uptown valley van vane vans vernon victoria verve veto vicar victor vie vine
    vineyard vise vista walker walling walnut wan warren wave waver wayne wean wed wedding welling
    westerly wetter wheeling wilson woodland woodlands worms worth wright yen yoga young zest""")
